import { Sandbox, Template, unwrap } from "agentenv";
import { createE2bHandler } from "agentenv/e2b";
import { sandboxFixture } from "agentenv/testing";

await using sandbox = await unwrap(Sandbox.create(await unwrap(Template.base())));
const { exitCode } = await unwrap(sandbox.exec("true"));
exitCode satisfies number;
// @ts-expect-error -- the types are real ones, and not `any`
sandbox.fork({ count: "two" });
sandboxFixture((prepared) => prepared.files.write("/a", "b"));
createE2bHandler({ apiKey: "key" });
