import * as agentenv from "agentenv";
import job from "./job.cjs";

console.log(await job(agentenv));
