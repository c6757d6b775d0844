// Runs cells for child_kernel.py. The inspector's REPL mode allows await at the top, and declaring a name again.
const fs = require('node:fs');
const inspector = require('node:inspector');
const { createRequire } = require('node:module');
const net = require('node:net');
const readline = require('node:readline');
const { pathToFileURL } = require('node:url');
const util = require('node:util');
const vm = require('node:vm');

const session = new inspector.Session();
session.connect();
const post = (method, params) =>
  new Promise((resolve, reject) => session.post(method, params, (error, reply) => (error ? reject(error) : resolve(reply))));

globalThis.require = createRequire(`${process.cwd()}/cell.js`);
const own = {
  // V8's generator cannot be seeded again, so this is sfc32.
  reseed() {
    const s = new Uint32Array(4);
    const device = fs.openSync('/dev/urandom');
    fs.readSync(device, s);
    fs.closeSync(device);
    const next = () => {
      const t = (s[0] + s[1] + s[3]++) >>> 0;
      s[0] = s[1] ^ (s[1] >>> 9);
      s[1] = s[2] + (s[2] << 3);
      s[2] = ((s[2] << 21) | (s[2] >>> 11)) + t;
      return t;
    };
    Math.random = () => (next() * 2 ** 21 + (next() >>> 11)) / 2 ** 53;
  },
  load(name) {
    const found = globalThis.require.resolve(name);
    return import(found.startsWith('/') ? pathToFileURL(found).href : found);
  },
};
Object.defineProperty(globalThis, '__agentenv', { value: own });

// A cell is a script, which cannot have import statements.
const IMPORT = /^import\s+(?:([\w$]+)\s*,?\s*)??(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?\s*(?:from\s*)?('[^'\n]+'|"[^"\n]+");?/gm;
function rewrite(_, main, all, names, source) {
  const parts = [main && `default: ${main}`, names?.replace(/\s+as\s+/g, ': ')].filter(Boolean);
  const loaded = `await __agentenv.load(${source});`;
  return `const {${parts.join(', ')}} = ${loaded}${all ? ` const ${all} = ${loaded}` : ''}`;
}

async function fetchValue({ objectId, value, unserializableValue }) {
  const functionDeclaration = 'function (value) { __agentenv.value = value }';
  const { result: target } = await post('Runtime.evaluate', { expression: 'globalThis', objectGroup: 'cell' });
  await post('Runtime.callFunctionOn', { objectId: target.objectId, functionDeclaration, arguments: [{ objectId, value, unserializableValue }] });
  await post('Runtime.releaseObjectGroup', { objectGroup: 'cell' });
  return [own.value];
}

async function run(code) {
  const params = { expression: code.replace(IMPORT, rewrite), replMode: true, awaitPromise: true, objectGroup: 'cell' };
  own.evaluate = () => post('Runtime.evaluate', params);
  const reply = await vm.runInThisContext('__agentenv.evaluate()', { breakOnSigint: true });
  const [outcome] = await fetchValue(reply.exceptionDetails?.exception ?? reply.result);
  if (reply.exceptionDetails) throw outcome;
  const value = await outcome;
  return value === undefined ? {} : { data: { 'text/plain': util.inspect(value, { depth: 4 }) } };
}

let interrupt = () => {};
process.on('SIGINT', () => interrupt(new Error('The cell was interrupted')));
for (const event of ['uncaughtException', 'unhandledRejection']) process.on(event, (error) => console.error(error));
// A cell's output must be out before its answer.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);

const orders = readline.createInterface({ input: new net.Socket({ fd: 3, writable: false }) });
orders.on('close', () => process.exit());
orders.on('line', async (file) => {
  const answer = await new Promise((resolve, reject) => {
    interrupt = reject;
    run(fs.readFileSync(file, 'utf8')).then(resolve, reject);
  }).catch((error) => ({ error: [error?.name ?? 'Error', error?.message ?? util.inspect(error), error?.stack ?? ''].map(String) }));
  fs.writeFileSync(4, `${JSON.stringify(answer)}\n`);
});
