// Runs cells over stdio with the official client, which checks each result against its schema.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const { command, cells } = JSON.parse(process.argv[1]);
const client = new Client({ name: "test", version: "1" });
await client.connect(
  new StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env }),
);
await client.listTools();
const call = (name, args) => client.callTool({ name, arguments: args });

const { sessionId } = (await call("notebook_create", { title: "Three" })).structuredContent.session;
const results = {};
for (const [filename, content] of Object.entries(cells)) {
  const created = await call("cell_create", { sessionId, type: "code", filename, content });
  const cellId = created.structuredContent.cell.id;
  results[filename] = (await call("cell_execute", { sessionId, cellId })).structuredContent;
}
const refused = await call("cell_execute", { sessionId, cellId: "none" });
await client.close();
console.log(JSON.stringify({ results, refused }));
