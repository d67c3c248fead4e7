// Runs code through the official TypeScript client, and approves in each dialog.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [code, command, ...args] = process.argv.slice(2);
const capabilities = { elicitation: { form: { applyDefaults: true } } };
const client = new Client({ name: "test", version: "1" }, { capabilities });
let dialogs = 0;
client.setRequestHandler(ElicitRequestSchema, () => {
  dialogs += 1;
  return { action: "accept", content: { decision: "approve" } };
});
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
await client.listTools();
const { structuredContent } = await client.callTool({ name: "code_run", arguments: { code } });
console.log(JSON.stringify({ dialogs, result: structuredContent.result }));
await client.close();
