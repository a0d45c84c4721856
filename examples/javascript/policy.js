// Runs a policy from `rlexport export --to onnx`. It uses nothing of Node's, so it works in a browser too.
import * as ort from "onnxruntime-web";

const NOT_FINITE = { inf: Infinity, "-inf": -Infinity, nan: NaN }; // JSON has no such numbers.
const number = (value) => NOT_FINITE[value] ?? Number(value);

export class Policy {
  /** `model` is the .onnx file's bytes, and `guide` is the parsed .json file. */
  static async create(model, guide) {
    return Object.assign(new Policy(), { guide, session: await ort.InferenceSession.create(model) });
  }

  /** Runs one row. Inputs and outputs are flat arrays, by name. */
  async run(inputs) {
    const feeds = {};
    for (const { name, dtype, shape } of this.guide.inputs) {
      if (!(name in inputs)) throw new Error(`The input ${name} is missing.`);
      const values = [inputs[name]].flat(Infinity).map(dtype === "int64" ? BigInt : number);
      feeds[name] = new ort.Tensor(dtype, values, [1, ...shape]);
    }
    const outputs = Object.entries(await this.session.run(feeds));
    return Object.fromEntries(outputs.map(([name, tensor]) => [name, Array.from(tensor.data, Number)]));
  }

  /** Starts an episode. Call the result on each step, with the observation and what the last action earned. */
  episode() {
    const carried = this.guide.state;
    let state = Object.fromEntries(carried.map(({ input, initial }) => [input, initial]));
    return async (inputs) => {
      const outputs = await this.run({ ...inputs, ...state });
      if (outputs.dist_inputs?.some(Number.isNaN)) throw new Error("The network gave NaN.");
      state = Object.fromEntries(carried.map(({ input, output }) => [input, outputs[output]]));
      return outputs;
    };
  }

  /** Throws unless this runtime gives the answers of the test vectors. */
  async check() {
    for (const test of this.guide.tests) {
      const outputs = await this.run(test.inputs);
      for (const { name, dtype } of this.guide.outputs) {
        const expected = test.outputs[name].map(number);
        const size = expected.map(Math.abs).reduce((most, x) => (x < 1e6 && x > most ? x : most), 1);
        const allowed = (x) => (dtype.startsWith("float") && isFinite(x) ? Math.max(size, Math.abs(x)) : 0);
        const near = (x, at) =>
          x === outputs[name][at] || Math.abs(x - outputs[name][at]) <= this.guide.tolerance * allowed(x);
        if (!expected.every(near)) throw new Error(`${name} is ${outputs[name]}, not ${expected}.`);
      }
    }
  }
}
