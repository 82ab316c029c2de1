"""Finds the image files in a directory, and derives each one's split and class from the layout."""

import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from kanzoo.data.splits import ALL_SPLIT, SPLIT_ALIASES, find_named_splits, normalize_split_name
from kanzoo.errors import KanzooError

# Each split's files and their class names.
LabeledFiles = dict[str, tuple[list[Path], list[str]]]

UNLABELED = ""

# Pillow registers these formats, but they are data containers, videos or vector graphics.
_NON_RASTER_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Camera raw files are among these. Many are TIFF containers, of which Pillow would decode only the thumbnail.
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(hei[cf]s?|hif|avif|jxl|jxr|wdp|bpg|exr|hdr|pam|xcf|svgz?|eps|[ew]mf"
    r"|raw|dng|cr[23w]|nef|nrw|arw|sr[2fw]|orf|raf|rw[2l]|pef|x3f|3fr|iiq|erf|[kd]dc|dcr|mrw"
    r"|dcm|dicom|ima|nii(\.gz)?|nrrd|mh[ad]|mrc|dm[34]|czi|nd2|lif|lsm|svs|ndpi|mrxs"
    r"|(png|jpe?g|tiff?|bmp|p[bgp]m|fits)\.(gz|bz2|xz|zst))$"
)
# Annotation files can be as numerous as the images, so their content is not inspected.
_ANNOTATION_SUFFIXES = {".csv", ".json", ".txt", ".xml"}
_IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(avif|hei[cx]|mif1)|.{128}DICM",
    re.DOTALL,
)
_SIGNATURE_BYTES = 132
# Split names that are also common class names: train and boat, valid and invalid.
_AMBIGUOUS_NAMES = {"train", "valid"}
# Datasets put unlabeled test images in one such directory, for loaders that require a class directory.
_PLACEHOLDER_CLASSES = {"images", "test", "unknown", "unlabeled", "unlabelled"}
_LEGACY_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|p[gp]m|png|tiff?|webp)")


def select_image_files(files: Iterable[Path]) -> list[Path]:
    """Return the images among `files`, by suffix or else by content. Reject an image in an unsupported format."""
    readable_suffixes = {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if image_format in Image.OPEN and image_format not in _NON_RASTER_FORMATS
    }
    image_files, unsupported_files = [], []
    for file in files:
        suffix = file.suffix.lower()
        if suffix in readable_suffixes:
            image_files.append(file)
        elif _UNSUPPORTED_SUFFIX.search(file.name.lower()):
            unsupported_files.append(file)
        elif suffix not in _ANNOTATION_SUFFIXES and _has_image_signature(file):
            image_files.append(file)
    if unsupported_files:
        raise KanzooError(
            f"Cannot read the image {unsupported_files[0]}: its format is not supported "
            f"({len(unsupported_files):,} such file(s) in total). Convert them to PNG, JPEG or TIFF, or remove them."
        )
    return image_files


def _has_image_signature(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return _IMAGE_SIGNATURE.match(stream.read(_SIGNATURE_BYTES)) is not None


def parse_layout(directory: Path, files: list[Path]) -> LabeledFiles:
    """Return each split's files and class names, for the layout `CLASS/...` or `SPLIT/CLASS/...`."""
    root_depth = len(directory.parts)
    parents = [file.parts[root_depth:-1] for file in files]
    distinct_parents = set(parents)
    if distinct_parents == {()}:
        raise KanzooError(f"The images in {directory} have no classes: put each in a directory named after its class.")
    if () in distinct_parents:
        raise KanzooError(
            f"The image {files[parents.index(())]} has no class: move it into a class directory, or out of {directory}."
        )
    split_by_directory = _find_split_directories(directory, distinct_parents)
    splits = _group_files(directory, files, split_by_directory)
    if "test" in splits and "train" in splits:
        test_files, test_labels = splits["test"]
        is_placeholder = len(set(test_labels)) == 1 and test_labels[0].lower() in _PLACEHOLDER_CLASSES
        if is_placeholder and test_labels[0] not in splits["train"][1]:
            splits["test"] = test_files, [UNLABELED] * len(test_files)
            distinct_parents = {parent for parent in distinct_parents if split_by_directory[parent[0]] != "test"}
    _check_no_nested_splits(directory, distinct_parents, has_splits=bool(split_by_directory))
    return splits


def parse_legacy_layout(directory: Path, files: list[Path]) -> LabeledFiles:
    """Select and label `files` as kanzoo 0.2 did, for resuming its runs."""
    files = [file for file in files if _LEGACY_SUFFIX.fullmatch(file.suffix.lower()) and file.parent != directory]
    parents = {file.parent.relative_to(directory).parts for file in files}
    has_splits = any(parent[0].lower() in SPLIT_ALIASES and len(parent) > 1 for parent in parents)
    split_by_directory = {parent[0]: normalize_split_name(parent[0]) for parent in parents} if has_splits else {}
    return _group_files(directory, files, split_by_directory)


def _group_files(directory: Path, files: list[Path], split_by_directory: dict[str, str]) -> LabeledFiles:
    root_depth = len(directory.parts)
    class_depth = 1 if split_by_directory else 0
    splits: LabeledFiles = {}
    for file in files:
        parent = file.parts[root_depth:-1]
        split_files, labels = splits.setdefault(split_by_directory.get(parent[0], ALL_SPLIT), ([], []))
        split_files.append(file)
        labels.append(parent[class_depth] if len(parent) > class_depth else UNLABELED)
    return splits


def _find_split_directories(directory: Path, parents: set[tuple[str, ...]]) -> dict[str, str]:
    """Map each top-level directory to its split. The result is empty if those directories are classes."""
    top_level_names = {parent[0] for parent in parents}
    # Names such as seg_train and seg_test are splits only together: bullet_train and test_tube can be classes.
    named_splits = {name: find_named_splits(name) for name in top_level_names}
    if all(len(splits) == 1 for splits in named_splits.values()):
        split_by_directory = {name: min(splits) for name, splits in named_splits.items()}
        has_several_splits = len(set(split_by_directory.values())) > 1
        if has_several_splits or all(name.lower() in SPLIT_ALIASES for name in top_level_names):
            return split_by_directory
    has_class_directories = any(parent[0].lower() in SPLIT_ALIASES and len(parent) > 1 for parent in parents)
    if has_class_directories or _includes_split_names(top_level_names):
        non_split_directory = min(name for name in top_level_names if name.lower() not in SPLIT_ALIASES)
        split_directory = min(name for name in top_level_names if name.lower() in SPLIT_ALIASES)
        raise KanzooError(
            f"{directory} has the split directory {split_directory} next to {non_split_directory}, which is not a "
            "split: move or rename one of them to get the layout CLASS/... or SPLIT/CLASS/..."
        )
    return {}


def _includes_split_names(sibling_names: set[str]) -> bool:
    """Return whether `sibling_names` has several split aliases, or one that is not also a common class name."""
    split_names = {name.lower() for name in sibling_names} & SPLIT_ALIASES.keys()
    return len(split_names) > 1 or not split_names <= _AMBIGUOUS_NAMES


def _check_no_nested_splits(directory: Path, parents: set[tuple[str, ...]], has_splits: bool) -> None:
    """Reject layouts such as `CLASS/test/...`, whose test images would leak into the training data."""
    children: dict[tuple[str, ...], set[str]] = {}
    for parent in parents:
        for depth in range(1, len(parent)):
            children.setdefault(parent[:depth], set()).add(parent[depth])
    for parent, names in sorted(children.items()):
        is_inside_split = has_splits and len(parent) > 1
        if not is_inside_split and _includes_split_names(names):
            split_directory = min(name for name in names if name.lower() in SPLIT_ALIASES)
            raise KanzooError(
                f"{directory.joinpath(*parent, split_directory)} is named after a split, but is not directly in "
                f"{directory}: use the layout SPLIT/CLASS/..., or set --data.path to {directory.joinpath(*parent)}."
            )
