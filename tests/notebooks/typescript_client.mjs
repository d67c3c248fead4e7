import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [command, ...args] = process.argv.slice(1);
const client = new Client({ name: "test", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
// With the tools listed, the client checks each result against its output schema.
await client.listTools();
const call = async (name, args) =>
  (await client.callTool({ name, arguments: args })).structuredContent;

const { sessionId } = (await call("notebook_create", { title: "From TypeScript" })).session;
const cells = {
  "a.py": "print('py')",
  "b.ts": "const name: string = 'ts'; console.log(name)",
  "c.js": "console.log('js'); process.exit(2)",
};
const results = [];
for (const [filename, content] of Object.entries(cells)) {
  const { cell } = await call("cell_create", { sessionId, type: "code", filename, content });
  const { stdout, exitCode } = await call("cell_execute", { sessionId, cellId: cell.id });
  results.push([stdout, exitCode]);
}
await client.close();
console.log(JSON.stringify(results));
