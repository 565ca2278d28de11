"""Small seeded ONNX classifiers. Run as a script, it records onnxruntime's outputs for them.

It needs only numpy, onnx and onnxruntime, so any Python that has these can run it.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

OUTPUTS_PATH = Path(__file__).parents[1] / "pins/onnxruntime.json"
PIXELS = np.random.default_rng(1).integers(0, 256, (2, 3, 9, 8), dtype=np.uint8)
_WEIGHT_SHAPES = {"w": (4, 3, 3, 3), "dw": (4, 1, 2, 2), "b": (4,), "fc": (4, 3), "row": (8,)}
_HEAD = "p = GlobalAveragePool(h) f = Flatten(p) y = MatMul(f, fc)"
# By name: the opset, the input's type and the nodes.
GRAPHS = {
    "residual": (21, "float[N,3,9,8]", f"""
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w, b)
        variance = Exp(b) n = BatchNormalization<epsilon=0.01>(c, b, b, b, variance)
        r = Relu(n) d = Conv<group=4, auto_pad="SAME_UPPER">(r, dw) s = HardSigmoid(d)
        m = Mul(s, c) h = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(m) {_HEAD}"""),
    "old-opset": (9, "float[N,3,9,8]", """
        q = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect">(x) c = Conv<dilations=[2,1]>(q, w)
        k = Clip<min=-1.0, max=2.0>(c) a = AveragePool<kernel_shape=[3,3], pads=[1,0,1,1]>(k)
        s = Slice<starts=[1], ends=[-1], axes=[3]>(a) l = LeakyRelu<alpha=0.2>(s)
        m = ReduceMean<axes=[2,3], keepdims=0>(l) g = MatMul(m, fc) y = Softmax(g)"""),
    "attention": (21, "float[N,3,9,8]", """
        size = Shape<end=1>(x) rest = Constant<value_ints=[-1,8]>()
        shape = Concat<axis=0>(size, rest) tokens = Reshape(x, shape)
        n = LayerNormalization(tokens, row, row) t = Transpose<perm=[0,2,1]>(n)
        scores = MatMul(n, t) a = Softmax(scores) v = MatMul(a, n)
        g = Gelu<approximate="tanh">(v) index = Constant<value_int=-2>()
        token = Gather<axis=1>(g, index) l, r = Split<axis=1, num_outputs=2>(token)
        d = Sub(l, r) y = Gemm<alpha=0.5>(d, fc)"""),
    "resize": (19, "float[N,3,9,8]", f"""
        scales = Constant<value_floats=[1.0,1.0,2.0,2.0]>()
        u = Resize<mode="linear">(x, "", scales) c = Conv(u, w)
        n = InstanceNormalization(c, b, b) h = HardSwish(n) {_HEAD}"""),
    "nhwc-uint8": (13, "uint8[N,9,8,3]", f"""
        pixels = Cast<to=1>(x) scale = Constant<value_float=255.0>() unit = Div(pixels, scale)
        t = Transpose<perm=[0,3,1,2]>(unit) c = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(t, w)
        h = Tanh(c) {_HEAD}"""),
    "static-batch": (17, "float[1,3,9,8]", """
        c = Conv(x, w) p = GlobalMaxPool(c) shape = Constant<value_ints=[1,4]>()
        f = Reshape(p, shape) y = MatMul(f, fc)"""),
    "quantized": (21, "float[N,3,9,8]", f"""
        scale = Constant<value_float=0.11>() zero = Constant<value=int8 {{-3}}>()
        c = Conv(x, w) q = QuantizeLinear(c, scale, zero) d = DequantizeLinear(q, scale, zero)
        h = Sigmoid(d) {_HEAD}"""),
}  # fmt: skip


def create_model(opset, input_type, nodes):
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} net ({input_type} x) => (float[N,3] y) {{{nodes}}}")
    rng = np.random.default_rng(0)
    for name, shape in _WEIGHT_SHAPES.items():
        values = (rng.integers(-99, 100, shape) / 99).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def record_outputs():
    import onnxruntime

    outputs = {"version": onnxruntime.__version__}
    for name, graph in GRAPHS.items():
        session = onnxruntime.InferenceSession(create_model(*graph).SerializeToString())
        is_uint8 = graph[1].startswith("uint8")
        inputs = PIXELS.transpose(0, 2, 3, 1) if is_uint8 else (PIXELS / 255).astype(np.float32)
        outputs[name] = [session.run(None, {"x": row[None]})[0][0].tolist() for row in inputs]
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in outputs.items())
    OUTPUTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_outputs()
