// Hosts a plugin's runtime.mjs.
import { createInterface } from "node:readline";

const mark = process.argv[2];
const emitting = new Map<number, (answer: any) => void>();
let runtime: any;
let emits = 0;

// `slice` can cut a character in half.
const mended = (_: string, value: unknown) => (typeof value === "string" ? value.toWellFormed() : value);
const send = (message: object) => process.stdout.write(`\n${mark}${JSON.stringify(message, mended)}\n`);
const encoded = (response: any) => ({ ...response, body: Buffer.from(response?.body ?? "").toString("base64") });

async function emit(event: unknown) {
  const number = emits++;
  send({ emit: number, event });
  const answer: any = await new Promise((resolve) => emitting.set(number, resolve));
  emitting.delete(number);
  if ("error" in answer) throw new Error(answer.error);
  return answer.result;
}

const operations: Record<string, (given: any) => Promise<unknown>> = {
  async start(facts) {
    runtime = await (await import("/coral/plugin/runtime.mjs")).start({ ...facts, emit });
    return { view: runtime?.view && { plugin: runtime.view.plugin, title: runtime.view.title } };
  },
  stop: async () => void (await runtime?.stop?.()),
  render: async () => encoded({ body: await runtime.view.render() }),
  read: async ({ name, query, events }) => encoded(await runtime.view.read(name, new URLSearchParams(query), { events })),
  handle: async ({ name, query }) => (await runtime.view.handle(name, new URLSearchParams(query)), {}),
  receive: async ({ body, ...request }) =>
    runtime?.receive ? encoded(await runtime.receive({ ...request, body: Buffer.from(body, "base64") })) : { status: 404 },
};

// A refused emit that nobody awaits must not end the runtime.
process.on("unhandledRejection", (error) => console.error(error));
for await (const line of createInterface({ input: process.stdin })) {
  const message = JSON.parse(line);
  if ("emitted" in message) {
    emitting.get(message.emitted)?.(message);
  } else {
    operations[message.op](message.given).then(
      (result) => send({ id: message.id, result: result ?? null }),
      (error) => (console.error(error), send({ id: message.id, error: `${error}` })),
    );
  }
}
process.exit(0);
