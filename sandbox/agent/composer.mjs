// Runs a workspace's context.ts once. The job comes on standard input, and the last line is the answer.
import { readFile } from "node:fs/promises";
import { stripTypeScriptTypes } from "node:module";
import { json } from "node:stream/consumers";

async function read(path) {
  if (typeof path !== "string" || !path || path.startsWith("/") || path.split("/").includes("..")) {
    throw new Error(`read() takes a path inside the workspace, not ${JSON.stringify(path)}`);
  }
  return new TextDecoder().decode(await readFile(`/workspace/${path}`));
}

stripTypeScriptTypes("let loaded: true"); // The first use is slow, and this process starts ahead of need.
const { folder, facts } = await json(process.stdin);
let answer;
try {
  const composer = await import(`${folder}/context.ts`);
  answer = JSON.stringify({ messages: await composer.default({ ...facts, read }) });
} catch (error) {
  const line = /context\.ts:(\d+)/.exec(error?.stack ?? "");
  answer = JSON.stringify({ fault: `${error}${line ? ` (line ${line[1]})` : ""}` });
}
process.stdout.write(`\n${answer}\n`, () => process.exit(0));
