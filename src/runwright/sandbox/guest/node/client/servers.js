// Makes the objects that "runwright/servers" exports. They hold no list of tools. The host looks
// each name up when it is used, so they always follow the server's present list.
import { inspect } from "node:util";
import { sendCall } from "./calls.js";
import { framesOf, ToolError, watch } from "./failures.js";
import { askAndBlock } from "./requests.js";

// `await` and `JSON.stringify` look for these on any object.
const PROBED = ["then", "toJSON"];

export function serverModule(module) {
  const names = () => askAndBlock({ method: "function_names", module });
  const own = { [inspect.custom]: () => `[${module}: ${names().join(", ")}]` };
  const get = (_, name) =>
    typeof name === "symbol" || name in own || PROBED.includes(name)
      ? own[name]
      : toolFunction(module, name);
  return new Proxy(own, {
    get,
    has: (_, name) => names().includes(name),
    ownKeys: names,
    getOwnPropertyDescriptor: (_, name) =>
      names().includes(name)
        ? { value: get(_, name), enumerable: true, configurable: true }
        : undefined,
  });
}

function toolFunction(module, name) {
  return (args = {}) =>
    watch(`${module}.${name}`, async (call) => {
      try {
        if (typeof args !== "object" || args === null || Array.isArray(args)) {
          throw new TypeError(`${call.name} takes one object, with its arguments by name.`);
        }
        return await sendCall(call, "call_function", module, name, args);
      } catch (error) {
        if (error instanceof ToolError) throw error;
        const mistake = new TypeError(error.message);
        mistake.stack = [`${mistake}`, ...framesOf(call)].join("\n");
        throw mistake;
      }
    });
}
