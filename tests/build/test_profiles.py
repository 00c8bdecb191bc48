import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.build.profiles import profiles_for
from pipeline.core.errors import InputError
from pipeline.core.options import ProfileOptions
from pipeline.core.recipe_file import make_recipe
from pipeline.execution.shapes import covers, describe
from tests.graphs import Net


def with_inputs(**shapes):
    net = Net()
    for name, shape in shapes.items():
        net.output(net.op("Relu", net.input(name, shape)))
    return net.model()


def described(model, seen=None, **options):
    return [
        describe(profile) for profile in profiles_for(model, make_recipe(**options).view(ProfileOptions), seen or {})
    ]


def test_a_static_model_has_no_profile():
    assert described(with_inputs(x=(1, 4))) == []


def test_the_batch_is_widened_wherever_its_symbol_stands():
    model = with_inputs(ids=("batch", "length"), state=(2, "batch", 8), fixed=(3,))
    seen = {"ids": [[2, 5], [2, 9], [2, 40]]}
    assert described(model, seen, max_batch=4) == ["ids 1..4x5..40, state 2x1..4x8"]


def test_an_input_that_is_left_out_follows_the_symbols_of_those_given():
    model = with_inputs(ids=("batch", "length"), mask=("batch", "length"))
    seen = dict.fromkeys(("ids", "mask"), [[1, 9]] * 3)
    assert described(model, seen, min_shapes="ids:1x2", max_shapes="ids:32x128") == [
        "ids 1..32x2..128, mask 1..32x2..128"
    ]


def test_max_shapes_alone_widens_the_default_range():
    assert described(with_inputs(x=("batch", 4)), max_shapes="x:32x4") == ["x 1..32x4"]
    assert described(with_inputs(x=("batch", "length")), max_shapes="x:32x4") == ["x 1..32x4"]
    assert described(with_inputs(x=("batch", 4)), opt_shapes="x:4x4") == ["x 4x4"]


@given(
    st.text("ab:/,. x1", min_size=1).filter(lambda name: name == name.strip()),
    st.lists(st.integers(1, 9999), min_size=1, max_size=5),
)
def test_any_name_can_be_given_in_quotes(name, dims):
    model = with_inputs(**{name: [f"d{axis}" for axis in range(len(dims))], "other": ("n",)})
    text = f"'{name}':{'x'.join(map(str, dims))},other:7"
    (profile,) = profiles_for(model, make_recipe(opt_shapes=text).view(ProfileOptions), {})
    assert (profile[name].opt, profile["other"].opt) == (tuple(dims), (7,))


def test_a_name_with_a_colon_needs_no_quotes():
    assert described(with_inputs(**{"input:0": ("n", 3)}), opt_shapes="input:0:2x3") == ["input:0 2x3"]


def test_an_input_that_holds_a_shape_takes_its_values():
    net = Net()
    net.output(net.op("Expand", net.input(shape=(1, 1)), net.input("size", (2,), np.int64)))
    assert described(net.model(), min_shapes="size:1x1", max_shapes="size:4x9") == ["size 1..4x1..9"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, r"Give --opt-shapes x:Nx3xN"),
        ({"opt_shapes": "1x3x8"}, "Write it as x:"),
        ({"opt_shapes": ""}, "Write it as x:"),
        ({"opt_shapes": "y:1x3x8"}, r"names 'y', but the inputs are \['x'\]"),
        ({"opt_shapes": "x:1x4x8"}, "but the model has"),
        ({"opt_shapes": "x:1x3"}, "but the model has"),
        ({"min_shapes": "x:4x3x8", "max_shapes": "x:2x3x8"}, "min <= opt <= max"),
        ({"min_shapes": ["x:1x3x8"] * 2, "max_shapes": "x:2x3x8"}, "once for every profile"),
    ],
)
def test_bad_shapes(options, expected):
    with pytest.raises(InputError, match=expected):
        described(with_inputs(x=("batch", 3, "width")), **options)


def ultralytics_export(shape=("batch", 3, "height", "width"), best=0, **metadata):
    """With `best`, it keeps that many of its cells, as an end-to-end head does."""
    net = Net()
    net.metadata = {"stride": "32", "names": "['a']", **metadata}
    cells = net.op("MaxPool", net.input("images", shape), kernel_shape=[8, 8], strides=[8, 8])
    rows = net.op("Reshape", cells, net.ints([0, 3, -1]))
    return net.output(net.op("TopK", rows, net.ints([best]), outputs=2)[0] if best else rows).model()


SQUARE = {"images": [[1, 3, 640, 640]] * 3}


def test_an_ultralytics_export_takes_the_rectangles_of_predict_and_val():
    (profile,) = profiles_for(ultralytics_export(), make_recipe().view(ProfileOptions), SQUARE)
    assert profile["images"].opt == (1, 3, 640, 640)
    assert all(covers(profile, {"images": (1, 3, *size)}) for size in [(480, 640), (640, 32), (384, 672), (672, 672)])


@pytest.mark.parametrize(
    ("export", "options", "expected"),
    [
        ({"stride": "64"}, {}, "1..8x3x64..704x64..704"),
        ({"best": 100}, {}, "1..8x3x96..672x96..672"),
        ({"best": 80 * 80}, {}, "1..8x3x640x640"),
        ({"task": "classify"}, {}, "1..8x3x640x640"),
        ({"shape": ("batch", 3, 640, 640)}, {}, "1..8x3x640x640"),
        ({}, {"max_shapes": "images:2x3x1280x1280"}, "1..2x3x32..1280x32..1280"),
        ({}, {"opt_shapes": "images:1x3x640x640"}, "1x3x640x640"),
    ],
)
def test_an_ultralytics_export_gets_only_sizes_that_it_can_take(export, options, expected):
    assert described(ultralytics_export(**export), SQUARE, **options) == [f"images {expected}"]
