"""Trains the demo's detector on generated scenes and writes pipeline/demo/detector.onnx.

Needs torch and torchvision, which the project itself does not. Takes about five minutes on one core:

    python scripts/train_demo.py
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from pipeline.data.resizing import letterbox
from pipeline.demo.scenes import CLASS_NAMES, MAX_SHAPES, draw_scene

SIDE = 128
STRIDES = (8, 16, 32)
SIDES_PER_LEVEL = ((0, 28), (24, 52), (44, SIDE))  # the longer side of the boxes that each level answers for
BINS = 8  # a box edge is a distribution over this many distances, in strides
BATCH = 16
SHIPPED = Path(__file__).parents[1] / "pipeline" / "demo" / "detector.onnx"


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Halves the map, then joins it with a residual refinement of itself."""

    def __init__(self, inputs: int, width: int, inner: int) -> None:
        super().__init__()
        self.down = conv(inputs, width, 3, 2)
        self.refine = nn.Sequential(conv(width, inner, 3), conv(inner, width, 3))
        self.join = conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.join(torch.cat([x, x + self.refine(x)], 1))


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.shared = conv(width, 32, 3)
        self.edges, self.scores = nn.Conv2d(32, 4 * BINS, 1), nn.Conv2d(32, len(CLASS_NAMES), 1)
        nn.init.constant_(self.scores.bias, -4.5)  # few cells hold an object

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.shared(x)
        cells = int(x.shape[2]) * int(x.shape[3])
        return self.edges(x).reshape(-1, 4 * BINS, cells), self.scores(x).reshape(-1, len(CLASS_NAMES), cells)


class Detector(nn.Module):
    """An anchor-free detector with three levels, whose output is [batch, 4 + classes, cells] as YOLOv8's is."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(3, 16, 3, 2), conv(16, 16, 3, 2))
        self.stages = nn.ModuleList([Stage(16, 32, 16), Stage(32, 48, 32), Stage(48, 48, 32)])
        self.merges = nn.ModuleList([conv(32 + 48, 32), conv(48 + 48, 48)])
        self.heads = nn.ModuleList([Head(32), Head(48), Head(48)])
        cells = [(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(SIDE // s) for x in range(SIDE // s)]
        table = torch.tensor(cells).T.contiguous()
        self.centres, self.strides = table[None, :2].clone(), table[None, 2:].clone()
        self.distances = torch.arange(BINS, dtype=torch.float32).reshape(1, 1, BINS, 1)

    def features(self, x: Tensor) -> list[Tensor]:
        levels, x = [], self.stem(x)
        for stage in self.stages:
            levels.append(x := stage(x))
        for at in (1, 0):
            coarser = functional.interpolate(levels[at + 1], scale_factor=2.0)
            levels[at] = self.merges[at](torch.cat([levels[at], coarser], 1))
        return levels

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's top-left and bottom-right corners, in strides, and its class logits."""
        edges, logits = zip(
            *(head(level) for head, level in zip(self.heads, self.features(x), strict=True)), strict=True
        )
        bins = torch.cat(edges, 2).reshape(-1, 4, BINS, int(self.strides.shape[2]))
        before, after = (bins.softmax(2) * self.distances).sum(2).split(2, 1)
        return self.centres - before, self.centres + after, torch.cat(logits, 2)

    def forward(self, x: Tensor) -> Tensor:
        low, high, logits = self.predict(x)
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, logits.sigmoid()], 1)


def training_set(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Letterboxed images, and their boxes and classes. Unused places hold an empty box."""
    images = np.empty((count, SIDE, SIDE, 3), np.uint8)
    boxes, classes = np.zeros((count, MAX_SHAPES, 4), np.float32), np.zeros((count, MAX_SHAPES), np.int64)
    for number in range(count):
        scene = draw_scene("training", number)
        images[number], geometry = letterbox(scene.image, (SIDE, SIDE), 114)
        boxes[number, : len(scene.boxes)] = scene.boxes * (geometry.gain * 2) + geometry.offset * 2
        classes[number, : len(scene.boxes)] = scene.classes
    return torch.from_numpy(images), torch.from_numpy(boxes), torch.from_numpy(classes)


def augmented(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    if torch.rand(()) < 0.5:
        images = images.flip(2)
        boxes = torch.stack([SIDE - boxes[..., 2], boxes[..., 1], SIDE - boxes[..., 0], boxes[..., 3]], -1)
    return images[..., torch.randperm(3)].permute(0, 3, 1, 2).float() / 255, boxes


def assign(net: Detector, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Which cells are near the middle of a box of their level's size, and for each cell the nearest such box."""
    strides, sizes = net.strides[0, 0], boxes[..., 2:] - boxes[..., :2]
    offsets = ((boxes[..., :2] + sizes / 2)[..., None] - net.centres * net.strides).abs()
    near = (offsets <= torch.maximum(0.4 * sizes[..., None], strides / 2)).all(2)
    least, most = torch.tensor([SIDES_PER_LEVEL[STRIDES.index(stride)] for stride in strides.tolist()]).T
    longer = sizes.amax(-1, keepdim=True)
    distance, nearest = offsets.sum(2).masked_fill(~(near & (longer > least) & (longer <= most)), torch.inf).min(1)
    return distance.isfinite(), nearest


def loss_of(net: Detector, images: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
    low, high, logits = net.predict(images)
    positive, nearest = assign(net, boxes)
    rows, cells = positive.nonzero(as_tuple=True)
    found = (torch.cat([low, high], 1) * net.strides)[rows, :, cells]
    box_loss = generalized_box_iou_loss(found, boxes[rows, nearest[rows, cells]])
    wanted = torch.zeros_like(logits)  # a score learns how well its own box fits
    wanted[rows, classes[rows, nearest[rows, cells]], cells] = (1 - box_loss.detach()).clamp(min=0.1)
    score_loss = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
    return (3 * box_loss.sum() + score_loss) / len(rows)


def train(steps: int, scenes: int) -> Detector:
    torch.manual_seed(0)
    images, boxes, classes = training_set(scenes)
    net = Detector().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        chosen = torch.randint(scenes, (BATCH,))
        loss = loss_of(net, *augmented(images[chosen], boxes[chosen]), classes[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}, {time.process_time():.0f} s of CPU", flush=True)
    return net.eval()


def export(net: Detector, path: Path) -> None:
    stream, image = io.BytesIO(), torch.zeros(1, 3, SIDE, SIDE)
    torch.onnx.export(
        net, (image,), stream, input_names=["images"], output_names=["output0"], opset_version=17, dynamo=False
    )
    model = onnx.load_from_string(stream.getvalue())
    shape = (1, 4 + len(CLASS_NAMES), net.strides.shape[2])
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, shape))
    metadata = {"task": "detect", "stride": max(STRIDES), "imgsz": [SIDE, SIDE], "batch": 1}
    metadata |= {"names": dict(enumerate(CLASS_NAMES)), "description": "trt-pipeline's demo detector"}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    print(f"{path}: {path.stat().st_size:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--scenes", type=int, default=5000)
    parser.add_argument("--out", type=Path, default=SHIPPED)
    options = parser.parse_args()
    torch.set_num_threads(1)
    export(train(options.steps, options.scenes), options.out)


if __name__ == "__main__":
    main()
