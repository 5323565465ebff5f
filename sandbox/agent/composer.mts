// Runs a workspace's context.ts once. The job comes on standard input, and the answer follows the job's mark.
// It is TypeScript itself so that Node's type stripper, which is slow to load, is ready before the job comes.
import { readFileSync } from "node:fs";

interface Job {
  folder: string;
  mark: string;
  facts: Record<string, unknown>;
}

export default async function read(path: unknown): Promise<string> {
  if (typeof path !== "string" || !path || path.startsWith("/") || path.split("/").includes("..")) {
    throw new Error(`read() takes a path inside the workspace, not ${JSON.stringify(path)}`);
  }
  return new TextDecoder().decode(readFileSync(`/workspace/${path}`));
}

const output = process.stdout;
const { folder, mark, facts }: Job = JSON.parse(readFileSync(0, "utf8"));
let answer: string;
try {
  const composer = await import(`${folder}/context.ts`);
  answer = JSON.stringify({ messages: await composer.default({ ...facts, read }) });
} catch (error: any) {
  const line = /context\.ts:(\d+)/.exec(error?.stack ?? "");
  answer = JSON.stringify({ fault: `${error}${line ? ` (line ${line[1]})` : ""}` });
}
output.write(`${mark}${answer}\n`, () => process.exit(0));
