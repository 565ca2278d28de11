"""The built-in detectors against their libraries."""

import pytest
import torch
from PIL import Image
from torchvision import models

from harness import BadInput, Dataset, Unsuitable
from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from harness_detection2d.models.torchvision import torchvision_detector
from harness_detection2d.task import detection2d

TASK = detection2d()
DATASET = Dataset("detection2d", None, classes=["dog", "person"])
SSDLITE = "ssdlite320_mobilenet_v3_large"


def test_a_torchvision_checkpoint_loads_with_cocos_labels(tmp_path):
    network = models.get_model(SSDLITE, weights_backbone=None)
    torch.save(network.state_dict(), path := tmp_path / "weights.pt")
    model = torchvision_detector(
        DATASET, state := read_checkpoint(path), name=SSDLITE, classes="coco"
    )
    apply_checkpoint(model, state, path)
    assert all(map(torch.equal, model.network.parameters(), network.parameters()))
    assert model.network.model_labels == [18, 1]


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (None, {"name": "retinanet_resnet50"}, "did you mean 'retinanet_resnet50_fpn'"),
        ({"weight": torch.ones(1)}, {"name": SSDLITE}, "'weights' has no class names"),
        (None, {"name": SSDLITE, "classes": "dataset"}, "'classes' needs 'weights'"),
        (None, {"name": SSDLITE, "image_size": 64}, "fixed input size"),
    ],
)
def test_bad_torchvision_options_are_rejected(checkpoint, options, message):
    with pytest.raises(BadInput, match=message):
        torchvision_detector(DATASET, checkpoint, **options)


def save_detector(path, family, **processor_options):
    transformers = pytest.importorskip("transformers")
    options = {"id2label": {0: "person", 1: "N/A", 2: "dog"}}
    if family == "Yolos":
        options |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        options |= {"intermediate_size": 16, "image_size": [48, 48], "num_detection_tokens": 6}
    else:
        layers = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
        options["backbone_config"] = transformers.ResNetConfig(**layers, out_features=["stage2"])
        options |= {"d_model": 32, "num_queries": 6, "encoder_layers": 1, "decoder_layers": 1}
        options |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = getattr(transformers, f"{family}Config")(**options)
    network = transformers.AutoModelForObjectDetection.from_config(config).eval()
    size = {"shortest_edge": 48, "longest_edge": 80}
    processor = getattr(transformers, f"{family}ImageProcessor")(size=size, **processor_options)
    network.save_pretrained(path)
    processor.save_pretrained(path)
    return network, processor


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr", "Yolos"])
def test_a_transformers_detector_equals_its_pipeline(tmp_path, family):
    network, processor = save_detector(tmp_path, family)
    from harness_detection2d.models.transformers import transformers_detector

    model = transformers_detector(DATASET, path=tmp_path).network.eval()
    pixels = torch.randint(256, (30, 41, 3), dtype=torch.uint8)
    inputs = processor(images=Image.fromarray(pixels.numpy()), return_tensors="pt")
    [expected] = processor.post_process_object_detection(network(**inputs), 0, [(30, 41)])
    images = (pixels.permute(2, 0, 1)[None] / 255).requires_grad_()
    assert (model.model.preprocessor(images) - inputs["pixel_values"]).abs().max() < 0.03
    [actual] = model.model(images)
    for name in ("boxes", "scores"):
        torch.testing.assert_close(actual[name], expected[name], atol=0.01, rtol=0.01)
    truth = TASK.collate([{"boxes": [[2, 2, 20, 20]], "labels": [0]}])
    assert torch.autograd.grad(TASK.loss([actual], truth).sum(), images)[0].any()
    assert TASK.output(model.train(), images, truth).isfinite().all()


def test_unsupported_transformers_detectors_are_rejected(tmp_path):
    save_detector(tmp_path, "Detr")
    from harness_detection2d.models.transformers import transformers_detector

    with pytest.raises(Unsuitable, match="lacks 1 of the dataset's classes: dog"):
        transformers_detector(DATASET, path=tmp_path, classes=["person", "cat", "cow"])
    save_detector(tmp_path, "Detr", pad_size={"height": 96, "width": 96})
    with pytest.raises(BadInput, match="does more than resize and normalize"):
        transformers_detector(DATASET, path=tmp_path)
