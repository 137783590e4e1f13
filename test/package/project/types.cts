import { Template } from "agentenv";

Template.base().map((template): string => template.id);
