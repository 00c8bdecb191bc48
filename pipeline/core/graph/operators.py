"""The operator table: each class of ONNX operators once. A rule that needs one more operator adds it to a class."""

from collections.abc import Iterable

import onnx
from onnx import NodeProto

from pipeline.core.graph.nodes import STANDARD_DOMAINS, attribute

Q, DQ = "QuantizeLinear", "DequantizeLinear"
QDQ_OPS = (Q, DQ)
TYPE_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "fp8": (-448, 448)}  # of the codes that a Q writes
NMS = "NonMaxSuppression"

# Layers: the operators that hold multiply-adds.
CONV_OPS = ("Conv", "ConvTranspose")
WEIGHTED_OPS = (*CONV_OPS, "Gemm", "MatMul")
MATRIX_OPS = ("Conv", "Gemm", "MatMul")  # a weight matrix times the input, or its im2col
BIASED_OPS = (*CONV_OPS, "Gemm")  # the bias is their third input
PRODUCT_OPS = (*WEIGHTED_OPS, "Einsum")  # of their first two inputs
COMPOSITE_OPS = ("Einsum", "Attention")  # they hold matrix products, and are rewritten as MatMuls
RECURRENT_OPS = ("LSTM", "GRU", "RNN")
LAYER_OPS = (*WEIGHTED_OPS, *RECURRENT_OPS)
MULTIPLYING_OPS = (*LAYER_OPS, *COMPOSITE_OPS)

# Operators that only move values, from the narrowest class to the widest.
IDENTITY_OPS = ("Identity", "Cast")  # every value stays in its place
VIEW_OPS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")  # the same bytes under another shape
LAYOUT_OPS = (*VIEW_OPS, "Transpose", "Cast")  # every value is kept, once
SLICING_OPS = ("Split", "Slice", "Gather")
DATA_MOVEMENT_OPS = (*LAYOUT_OPS, *SLICING_OPS, "Pad", "MaxPool", "DepthToSpace", "SpaceToDepth")  # of one input
COPYING_OPS = (*DATA_MOVEMENT_OPS, "Concat")  # of their `data_inputs`
REARRANGING_OPS = (*COPYING_OPS, "Tile", "Expand")
VALUE_KEEPING_OPS = (*LAYOUT_OPS, "Expand")  # every value is kept, perhaps many times
INDEX_KEEPING_OPS = (*LAYOUT_OPS, "Where", "Add", "Clip", "Mod")  # between token ids and their embedding table

# The same, where rounding to another type does not count as a change.
CONVERSION_OPS = (*QDQ_OPS, "Cast")
RETYPING_OPS = (*QDQ_OPS, *IDENTITY_OPS)
PASS_THROUGH_OPS = (*QDQ_OPS, *COPYING_OPS)
# These give the same values in any float type, so a builder may move a Cast across them.
EXACT_OPS = (
    *(*REARRANGING_OPS, *QDQ_OPS, "Constant", "ConstantOfShape", "GatherElements"),
    *("Neg", "ReduceMax", "Relu", "Shape", "Size", "TopK", "Where"),
)
# These lose nothing in FP16. A DQ is part of the INT8 kernel that reads it, and its result is never stored.
LOSSLESS_OPS = (*COPYING_OPS, "Relu", DQ)

# TensorRT moves a Q up through these, so their inputs and outputs share a scale. A Resize must not interpolate.
SCALE_KEEPING_OPS = (
    *("Concat", "MaxPool", "Split", "Slice", "Resize", "Identity"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"),
)
# Those of them, besides Concat, that an offset is followed through.
OFFSET_KEEPING_OPS = ("MaxPool", "Split", "Slice", "Resize", "Identity", "Reshape", "Flatten", "Transpose")
FEATURE_MAP_MOVES = ("Concat", "Split", "Slice", "Resize")  # they stand between a CNN's Convs

# Pointwise operators.
ADDITIVE_OPS = ("Add", "Sub")
SCALING_OPS = ("Mul", "Div")
ARITHMETIC_OPS = (*ADDITIVE_OPS, *SCALING_OPS)
MANY_INPUT_OPS = (*ARITHMETIC_OPS, "Sum", "Max", "Min", "Mean", "Concat")  # all inputs are data, of one type
RECTIFIER_OPS = ("Relu", "LeakyRelu", "PRelu")  # f(a x) = a f(x) for a positive a
CLAMPING_OPS = ("Relu", "Clip")
GATE_OPS = ("Sigmoid", "HardSigmoid")
SMOOTH_OPS = (*GATE_OPS, "HardSwish", "Tanh", "Softplus", "Mish", "Elu", "Selu", "Gelu", "Erf")
EPILOGUE_OPS = (*RECTIFIER_OPS, "Clip", *SMOOTH_OPS, "BatchNormalization", *ARITHMETIC_OPS)  # fused behind a layer
POINTWISE_OPS = (
    *(*ARITHMETIC_OPS, *CLAMPING_OPS, *IDENTITY_OPS),
    *("Pow", "Min", "Max", "Neg", "Sigmoid", "Tanh", "Exp", "Sqrt", "Sin", "Cos"),
)
MASKING_OPS = (*ARITHMETIC_OPS, "Where", "Reshape", "Flatten", "Identity")  # fused around an attention's Softmax
FUSES_A_MUL_OPS = ("LayerNormalization", "Gelu", "Add", "Mul", "Div", "Relu")  # a Mul behind one joins its kernel
DECODING_OPS = (*ARITHMETIC_OPS, "Pow", "Exp")  # they turn a detector's raw values into coordinates
INSERTED_OPS = (*QDQ_OPS, "Add", "Sub", "Mul", "Pad")  # what the writer adds for quantizers, offsets and factors

# Pooling and normalization.
POOLING_OPS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool")
CHANNELWISE_OPS = ("MaxPool", "AveragePool", "Resize", "Identity")  # from a feature map to one of the same channels
CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")  # with a gain and a shift for each channel on axis 1
SAMPLE_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization")  # by each sample's statistics
UNIT_LENGTH_OPS = ("Div", "LpNormalization")  # the last step of a vector's normalization

# What is known of a result's values.
SOFTMAX_OPS = ("Softmax", "LogSoftmax")
PROBABILITY_OPS = ("Softmax", "Sigmoid")
SCORE_OPS = (*PROBABILITY_OPS, "Exp", "ArgMax")  # a detector's decode ends its class scores with one
BEST_OF_OPS = ("ArgMax", "ReduceMax")
NON_NEGATIVE_OPS = (*GATE_OPS, "Relu", "Softmax", "Softplus", "Abs", "Exp")
SIGN_KEEPING_OPS = (*PASS_THROUGH_OPS, *POOLING_OPS, "ReduceMean")
STEEP_OPS = ("Exp", "Pow", "Reciprocal", "Sinh", "Cosh", "Tan", "ReduceProd")  # a modest input can overflow FP16
# Behind these a map is still one, although it may have lost its batch axis or its only channel.
MAP_KEEPING_OPS = (*IDENTITY_OPS, *PROBABILITY_OPS, "Squeeze", "Gather", "Transpose", "ArgMax", "Clip")
# These show the same prediction in another form: logits as probabilities or as the best class.
PREDICTION_KEEPING_OPS = (*VALUE_KEEPING_OPS, *SOFTMAX_OPS, *BEST_OF_OPS, "Sigmoid", "TopK", "LpNormalization")
SUMMARIZING_OPS = (*LAYOUT_OPS, *SLICING_OPS, *BEST_OF_OPS)

# Shapes, selection and control.
SHAPE_OPS = ("Shape", "Size")
ANY_TYPE_OPS = (*SHAPE_OPS, "Cast")  # their result's type does not follow their input's
SELECTION_OPS = (NMS, "TopK")
DATA_DEPENDENT_SHAPE_OPS = (NMS, "NonZero", "Compress", "Unique")
CONTROL_OPS = ("If", "Loop")
RANDOM_OPS = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")

# Constants are folded only into these operators' operands: anything more could turn a small Expand into a large one.
CONSTANT_READING_OPS = (*LAYER_OPS, *CHANNEL_NORMS, *ARITHMETIC_OPS, "LayerNormalization", "Pad", "PRelu", "Clip")

# What TensorRT makes of them.
STANDALONE_OPS = (*POOLING_OPS, *SELECTION_OPS, *CONTROL_OPS, "Scan", "NonZero", "GridSample", "RoiAlign", "Einsum")
NOT_IN_RTX = (NMS, "NonZero")

# Integer operators, each with the float operator that it stands for and the position of its weight.
INTEGER_LAYERS = {
    "QLinearConv": ("Conv", 3),
    "QLinearMatMul": ("MatMul", 3),
    "ConvInteger": ("Conv", 1),
    "MatMulInteger": ("MatMul", 1),
}
RUNTIME_INTEGER_LAYERS = {"QGemm": ("Gemm", 3), "DynamicQuantizeMatMul": ("MatMul", 1)}  # ONNX Runtime's own
RUNTIME_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft")


def is_plugin(node: NodeProto) -> bool:
    """Whether only a TensorRT plugin implements the node's operator."""
    if node.domain in STANDARD_DOMAINS:
        return not onnx.defs.has(node.op_type)
    return node.domain not in RUNTIME_DOMAINS


def is_qdq(node: NodeProto) -> bool:
    """Whether the node is a QuantizeLinear or a DequantizeLinear."""
    return node.op_type in QDQ_OPS


def is_integer_operator(node: NodeProto) -> bool:
    """Whether the node is in ONNX Runtime's QOperator format, in which quantization is part of each operator."""
    known = node.op_type in INTEGER_LAYERS or node.op_type in RUNTIME_INTEGER_LAYERS
    return known or node.op_type.startswith(("QLinear", "DynamicQuantize", "MatMulInteger"))


def weight_axis(layer: NodeProto, port: int, rank: int) -> int:
    """Returns the output channel axis of a layer's constant operand."""
    if layer.op_type == "MatMul":
        return rank - 2 + port
    if layer.op_type == "Gemm" and not port:
        return int(attribute(layer, "transA", 0))
    return 0 if layer.op_type == "Conv" or attribute(layer, "transB", 0) else 1


def interpolates(node: NodeProto) -> bool:
    """Whether the node is a Resize that computes new values. The nearest mode only copies them."""
    return node.op_type == "Resize" and attribute(node, "mode", "nearest") != "nearest"


def extrapolates(node: NodeProto) -> bool:
    """Whether the node is a Resize that fills with a constant, which carries no factor and no offset."""
    return node.op_type == "Resize" and attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"


def data_inputs(node: NodeProto) -> list[str]:
    """Returns the inputs of a data-movement node that hold data, as opposed to shapes or indices."""
    return list(node.input if node.op_type == "Concat" else node.input[:1])


def is_smooth(nodes: Iterable[NodeProto]) -> bool:
    """Whether the nodes hold an activation that TensorRT runs as pointwise arithmetic, as it does SiLU."""
    ops = {node.op_type for node in nodes}
    return not ops.isdisjoint(SMOOTH_OPS) or {"Clip", "Mul"} <= ops
