// A warm esbuild: TypeScript text in, JavaScript text out. It runs none of what it is given.
import { createRequire } from "node:module";
import { readOrder, send } from "./client/link.js";

const esbuild = createRequire(`${process.argv[2]}/`)("esbuild");

async function compile({ source, filename, tsconfig }) {
  try {
    const { code } = await esbuild.transform(source, {
      loader: "ts",
      format: filename.endsWith(".cts") ? "cjs" : undefined,
      target: `node${process.versions.node}`,
      sourcefile: filename,
      sourcemap: "inline",
      charset: "utf8",
      tsconfigRaw: tsconfig ?? undefined,
      logLevel: "silent",
    });
    return { exit_code: 0, result: code };
  } catch (failure) {
    if (!failure.errors?.length) throw failure;
    const messages = await esbuild.formatMessages(failure.errors, { kind: "error", color: false });
    return { exit_code: 1, report: messages.join("").toWellFormed() };
  }
}

await compile({ source: "export const warm: number = 1", filename: "warm.ts" });
send({ type: "ready" });
for (;;) {
  const order = readOrder();
  send({ type: "done", token: order.token, ...(await compile(order)) });
}
