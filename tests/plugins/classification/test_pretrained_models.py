"""Each model, given the original image, must equal its library's own pipeline."""

import sys
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from harness import BadInput, Dataset, Sample, Split, Unsuitable, require_extra
from harness.checkpoints.loading import apply_checkpoint, read_checkpoint
from harness.models.model import add_normalization
from harness_classification.models import robustbench
from harness_classification.models.resizing import Resized
from harness_classification.models.timm import timm_model
from support.helpers import get_value
from support.image_files import IMAGES

IMAGE = Image.fromarray(IMAGES[0, :9, :12] // 2 + 64).resize((333, 250), Image.Resampling.BICUBIC)
INPUTS = transforms.ToTensor()(IMAGE)[None]


def create_dataset(classes, inputs=INPUTS):
    return Dataset("classification", Split(["0"], lambda _: Sample(inputs[0], 0)), classes=classes)


def run_model(model, inputs=INPUTS):
    return add_normalization(model, None).eval()(inputs)


def assert_close(actual, expected):
    """The libraries round the resized image to 8 bits."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 * expected.abs().max().item())


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", "test_resnet.r160_in1k"])
def test_timm_follows_its_config(monkeypatch, name):
    network = timm.create_model(name).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = []
    network.register_forward_pre_hook(lambda _, inputs: pixels.append(inputs[0]))
    model = timm_model(create_dataset(range(1000)), None, name=name)
    run_model(model)
    assert_close(pixels[0], transform(IMAGE)[None])
    run_model(model, INPUTS[..., :160, :160])  # already preprocessed
    assert_close(pixels[1], transform.transforms[-1](INPUTS[..., :160, :160]))
    model = timm_model(create_dataset(range(1000)), None, name=name, image_size=(250, 333))
    assert model.network is network


@pytest.fixture
def save_classifier(tmp_path):
    transformers = pytest.importorskip("transformers")

    def save(processor_name, **settings):
        labels = dict(enumerate(["dog", "ant", "cat"]))
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[4], depths=[1], id2label=labels
        )
        network = transformers.ResNetForImageClassification(config).eval()
        processor = getattr(transformers, f"{processor_name}ImageProcessor")(**settings)
        for item in (network, processor):
            item.save_pretrained(tmp_path / "saved")
        return network, processor, tmp_path / "saved"

    return save


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}, "image_mean": [0.1, 0.5, 0.7]}),
        ("ViT", {"size": {"height": 48, "width": 64}, "do_rescale": False}),
        ("Bit", {}),
        ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}),
    ],
)
def test_transformers_follows_its_processor_and_labels(save_classifier, name, settings):
    network, processor, path = save_classifier(name, **settings)
    from harness_classification.models.transformers import transformers_model

    model = transformers_model(create_dataset(["Ant", "cat", "dog"]), None, path=path)
    pixels, expected = [], processor(images=IMAGE, return_tensors="pt")["pixel_values"]
    stem = model.network.model.model.resnet.embedder
    stem.register_forward_pre_hook(lambda _, inputs: pixels.append(inputs[0]))
    assert_close(run_model(model), network(expected).logits[:, [1, 2, 0]])
    assert_close(pixels[0], expected)
    assert model.trained
    assert not transformers_model(create_dataset("ab"), None, path=path).trained


def test_transformers_classifier_is_attacked_in_a_grid(project, save_classifier):
    network, processor, path = save_classifier("ViT", size={"height": 4, "width": 4})
    pixels = processor(images=list(map(Image.fromarray, project.images)), return_tensors="pt")[
        "pixel_values"
    ]
    project.save_data(labels=network(pixels).logits.argmax(1).numpy())
    models = [{"use": "transformers", "path": path}, lambda: lambda x: network(2 * x - 1).logits]
    rows = project.run(models=models, attacks=[{"use": "fgsm", "eps": 0.5}])
    assert get_value(rows, model="transformers", attack="none") == 1
    assert rows["value"][:3].tolist() == rows["value"][3:].tolist()


@pytest.fixture
def zoo():
    if not find_spec("robustbench"):
        pytest.skip("robustbench is not installed")
    with (
        robustbench._import_utils() as utils,
        mock.patch.object(utils.gdown, "download") as download,
    ):
        download.side_effect = OSError
        yield utils


def test_robustbench_reads_its_model_directory_or_weights(tmp_path, zoo):
    models = zoo.all_models[zoo.BenchmarkDataset.cifar_10][zoo.ThreatModel.Linf]
    network, inputs = models["Wong2020Fast"]["model"]().eval(), INPUTS[..., :32, :32]
    dataset, options = create_dataset(range(10), inputs), {"name": "Wong2020Fast"}
    path = tmp_path / "cifar10/Linf/Wong2020Fast.pt"
    with pytest.raises(BadInput, match=f"could not download .* as {path}"):
        robustbench.robustbench_model(dataset, None, model_directory=tmp_path, **options)
    state = {f"module.{k}": v for k, v in network.state_dict().items() if k not in ("mu", "sigma")}
    saved = {"state_dict": state, "accuracy": np.float64(0.5)}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    model = robustbench.robustbench_model(dataset, None, model_directory=tmp_path, **options)
    assert run_model(model, inputs).equal(network(inputs))
    model = robustbench.robustbench_model(dataset, checkpoint := read_checkpoint(path), **options)
    apply_checkpoint(model, checkpoint, path)
    assert run_model(model, inputs).equal(network(inputs))
    with pytest.raises(BadInput, match="did you mean 'Wong2020Fast'"):
        robustbench.robustbench_model(dataset, None, name="Wong2020")
    with pytest.raises(Unsuitable, match="do not take images of shape"):
        robustbench.robustbench_model(create_dataset(range(10)), None, **options)


def test_robustbench_preprocessing_equals_the_librarys(zoo):
    with mock.patch.dict(sys.modules, pkg_resources=mock.Mock()):
        from robustbench.data import PREPROCESSINGS
    leaderboards = zoo.all_models[zoo.BenchmarkDataset.imagenet].values()
    entries = [entry for models in leaderboards for entry in models.values()]
    for name in {entry["preprocessing"] for entry in entries if entry["gdrive_id"] is not None}:
        actual = Resized(torch.nn.Identity(), *robustbench._PREPROCESSINGS[name])(INPUTS)
        assert_close(actual[0], PREPROCESSINGS[name](IMAGE))


def test_the_copy_of_robustbench_in_torchattacks_is_rejected(zoo, monkeypatch):
    monkeypatch.delattr(zoo, "download_gdrive_new")
    dataset = create_dataset(range(10), INPUTS[..., :32, :32])
    with pytest.raises(BadInput, match=r"torchattacks overwrites .* --force-reinstall robustbench"):
        robustbench.robustbench_model(dataset, None, name="Wong2020Fast")


def test_a_missing_extra_names_its_install_command():
    with (
        pytest.raises(BadInput, match=r'absent is not .* pip install "\.\[onnx\]"'),
        require_extra("onnx"),
    ):
        import absent  # noqa: F401
