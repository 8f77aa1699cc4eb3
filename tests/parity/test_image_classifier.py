"""Preprocessing and `classify` against Transformers, and the command."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import einloom as el
from tests.support import commands
from tests.support.checkpoints import write_json
from tests.support.families import (
    copy_of,
    family_folder,
    inputs_of,
    peer_of,
    peer_output,
    torch,
    transformers,
    write_family,
)

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (41, 58, 3), np.uint8))


def peer_pixels(source, image):
    return transformers.ViTImageProcessorPil.from_pretrained(source)(image, return_tensors="np")["pixel_values"]


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 24},
        {"size": {"height": 24, "width": 24}, "resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [1, 2, 3]},
        {"size": {"shortest_edge": 29}, "do_center_crop": True, "crop_size": 24, "rescale_factor": 0.01},
        {"size": 24, "do_rescale": False, "do_normalize": False, "resample": 0},
        {"size": 29, "default_to_square": False, "do_center_crop": True, "crop_size": 24},
        {"size": [19, 31], "do_center_crop": True, "crop_size": [24, 24], "resample": 1, "image_mean": 0.2},
        {"size": 24, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60, "resample": 4},
        {"size": 24, "do_normalize": False, "image_mean": [1, 2, 3], "do_convert_rgb": True, "resample": 5},
        {"size": 24, **dict.fromkeys(["do_rescale", "do_normalize"])},
        {"size": 99, "do_resize": None, "do_center_crop": True, "crop_size": 24},
        {"do_resize": False, "do_center_crop": True, "crop_size": {"height": 24, "width": 24}},
    ],
    ids=str,
)
def test_preprocessing_follows_the_checkpoint(tmp_path, settings):
    write_json(copy_of("vit", tmp_path) / "preprocessor_config.json", settings)
    for image in (PHOTO, PHOTO.rotate(90, expand=True)):
        assert_allclose(el.models.load(tmp_path).preprocess(image), peer_pixels(tmp_path, image)[0], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_images_as_people_save_them(tmp_path):
    model, path, grey = el.models.load(family_folder("vit")), tmp_path / "image.png", PHOTO.convert("L")
    sideways, palette = Image.Exif(), PHOTO.quantize(16)
    sideways[0x0112] = 6
    for image, options, seen in [
        (grey, {}, grey),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        (Image.merge("RGBA", [*PHOTO.split(), grey]), {}, PHOTO),
        (palette, {"transparency": bytes(range(16))}, palette),
        (PHOTO.rotate(90, expand=True), {"exif": sideways}, PHOTO),
    ]:
        image.save(path, **options)
        with Image.open(path) as opened:
            for source in (path, str(path), opened):
                assert np.array_equal(model.preprocess(source), model.preprocess(seen.convert("RGB")))


@pytest.mark.parametrize("kind", [None, "multi_label_classification"])
def test_labels_and_probabilities(tmp_path, kind):
    folder = copy_of("vit", tmp_path, id2label={str(n): f"thing {n}" for n in range(7)}, problem_type=kind)
    logits = peer_output(peer_of(folder), peer_pixels(folder, PHOTO))[0]
    wanted = (logits.sigmoid() if kind else logits.softmax(0)).sort(descending=True)
    labels, probabilities = zip(*el.models.load(folder).classify(PHOTO, top=99))
    assert list(labels) == [f"thing {n}" for n in wanted.indices]
    assert_allclose(probabilities, wanted.values, atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(value):
    model, bias = el.models.load(family_folder("vit")), np.array([value, *range(6)], np.float32)
    with pytest.raises(el.Error, match="not finite"):
        model.with_params(model.params | {"classifier.bias": el.tensor(bias)}).classify(PHOTO)


def test_a_real_model():
    source = "google/vit-base-patch16-224"
    model, pixels = el.models.load(source), peer_pixels(source, PHOTO)
    peer = transformers.ViTForImageClassification.from_pretrained(source).requires_grad_(False)
    assert_allclose(model.logits(model.preprocess(PHOTO)[None]), peer_output(peer, pixels), atol=1e-4)


def test_loss():
    model, pixels = el.models.load(family_folder("vit")), inputs_of("vit")
    wanted = peer_of(family_folder("vit"))(torch.tensor(pixels), labels=torch.tensor([6, 2])).loss.item()
    assert el.jit(model.loss)(model.params, pixels, np.array([6, 2])).item() == pytest.approx(wanted, rel=1e-5)


@pytest.mark.filterwarnings("error:.*no use for")
def test_a_model_without_a_classifier_gives_hidden_states(tmp_path):
    model, pixels = el.models.load(write_family(tmp_path, "vit", "ViTModel")), inputs_of("vit")
    assert_allclose(model.hidden_states(pixels), peer_output(peer_of(tmp_path), pixels), atol=1e-4)
    with pytest.raises(el.CheckpointError, match="has no classifier"):
        model.classify(PHOTO)


def test_bad_input(tmp_path):
    model = el.models.load(family_folder("vit"))
    PHOTO.save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:900])
    for call, message in [
        (lambda: model.classify(tmp_path / "cut.png"), "cut.png: .*truncated"),
        (lambda: model.classify(tmp_path / "absent.png"), "absent.png: No such file"),
        (lambda: model.classify(__file__), "is not an image"),
        (lambda: model.classify(np.zeros((3, 3))), "a path or a PIL image, not ndarray"),
        (lambda: model.classify(PHOTO, top=0), "top must be"),
        (lambda: model.logits(np.zeros((1, 24, 24, 3))), "channel=3, height=24"),
        (lambda: model.logits(np.zeros((1, 3, 24, 24), np.int32)), "normalised floats"),
    ]:
        with pytest.raises(el.Error, match=message):
            call()
    for settings in ({"image_processor_type": "CLIPImageProcessor"}, {"image_std": [1, 0, 1]}, {"resample": 9}):
        write_json(copy_of("vit", tmp_path) / "preprocessor_config.json", settings)
        with pytest.raises(el.CheckpointError, match=next(iter(settings))):
            el.models.load(tmp_path).classify(PHOTO)


def test_the_command_goes_on_after_a_bad_image(tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    done = commands.run("classify", family_folder("vit"), tmp_path / "absent.png", path, "--top", 2)
    wanted = [f"  {p:.4f}  {label}" for label, p in el.models.load(family_folder("vit")).classify(path, 2)]
    assert done.stdout.splitlines() == [str(path), *wanted]
    assert done.exit_code == 2 and "absent.png" in done.stderr


def test_labels_may_be_numbers(tmp_path):
    folder = copy_of("vit", tmp_path, id2label={str(n): 10 * n for n in range(7)})
    labels = [label for label, _ in el.models.load(folder).classify(Image.new("RGB", (8, 8)), top=7)]
    assert sorted(labels) == [str(10 * n) for n in range(7)]
