"""The export format: `NAME.json` has the metadata, and `NAME.ipu_bin` the StableHLO and weights."""

import contextlib
import dataclasses
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.export.archives import read_archive, write_archive
from ipu_ops.export.axes import Axis
from ipu_ops.export.portable import Portable
from ipu_ops.files import AnyPath, names_in, replace_file
from ipu_ops.lowering.check import Check
from ipu_ops.lowering.failures import Checks

_FORMAT_VERSION = 4
DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True)
class Interface:
    """The names and structure of an exported module's inputs and outputs.

    Attributes:
        inputs, outputs: The names of the module's arguments and results, in order.
        returns: Whether a call returns one array, a list, or a dict by name.
        tiles: Whether a batch may be split and padded to fit the module's fixed batch size.
        strings: The names of the inputs that are strings. The module takes their fingerprints.
        axes: The free axes of the inputs, other than the batch.
        independent: Whether an example's results are known not to depend on the rest of its batch.
        signature: The name that the model gave to its outputs as a whole.
    """

    inputs: Sequence[str]
    outputs: Sequence[Any]
    returns: Literal["array", "list", "dict"]
    tiles: bool = False
    strings: Sequence[str] = ()
    axes: Sequence[Axis] = ()
    independent: bool = False
    signature: str = DEFAULT_SIGNATURE


def positional(count: int) -> list[str]:
    """Returns the names that `np.savez` gives to unnamed arrays: arr_0, arr_1 and so on."""
    return [f"arr_{position}" for position in range(count)]


def files_of(stem: AnyPath) -> tuple[AnyPath, AnyPath]:
    """Returns the paths of an export's `.json` and `.ipu_bin` files."""
    return stem.with_name(f"{stem.name}.json"), stem.with_name(f"{stem.name}.ipu_bin")


def write_export(stem: AnyPath, portable: Portable, interface: Interface) -> None:
    """Writes `stem.ipu_bin` and then `stem.json`, so the JSON never exists without its data."""
    module, labels = portable.module, [label for label, _ in portable.weights]
    described, binary = files_of(stem)
    entries: dict[str, Any] = {
        "module": np.frombuffer(module.serialize(), np.uint8),
        "stablehlo": np.frombuffer(module.mlir_module_serialized, np.uint8),
        **{f"weight_{i}": _as_plain(array) for i, (_, array) in enumerate(portable.weights)},
    }
    binary_checksum = write_archive(binary, entries)
    description = {
        "format": _FORMAT_VERSION,
        "jax": jax.__version__,
        "x64": portable.is_wide,
        "platforms": module.platforms,
        "calling_convention": module.calling_convention_version,
        "kept_arguments": module.module_kept_var_idx,
        "weights": _described(labels, module.in_avals[: len(labels)]),
        "inputs": _described(interface.inputs, portable.arguments),
        "outputs": _described(interface.outputs, portable.results),
        "strings": interface.strings,
        "axes": list(map(dataclasses.asdict, interface.axes)),
        "checks": [
            {"message": check.message, "details": {name: t.name for name, t in check.details}}
            for check in portable.checks.items
        ],
        "returns": interface.returns,
        "signature": interface.signature,
        "tiles": interface.tiles,
        "independent": interface.independent,
        "binary_sha256": binary_checksum,
    }
    text = json.dumps(description | {"sha256": _checksum(description)}, indent=1)
    replace_file(described, f"{text}\n")


def read_export(path: AnyPath) -> tuple[Portable, Interface, bool]:
    """Loads the export at `path`, which is its folder or either of its two files.

    Returns the module with its weights, its interface, and whether it needs JAX's 64-bit mode.
    """
    file = _only_export(path) if path.is_dir() else path
    is_file = file.suffix in (".json", ".ipu_bin")
    described, binary = files_of(file.with_name(file.name.rpartition(".")[0]) if is_file else file)
    description = _read_description(_existing(described))
    if (entries := read_archive(_existing(binary), description["binary_sha256"])) is None:
        raise _damaged(binary, "its checksum is wrong")
    module = _read_module(entries, description, binary)
    weights = [
        (weight["name"], entries[f"weight_{i}"].view(jnp.dtype(weight["dtype"])))
        for i, weight in enumerate(description["weights"])
    ]
    inputs, outputs = ([x["name"] for x in description[side]] for side in ("inputs", "outputs"))
    interface = Interface(
        inputs,
        outputs,
        description["returns"],
        description["tiles"],
        description.get("strings", ()),  # From format 3.
        [Axis(**axis) for axis in description.get("axes", ())],  # From format 4, as are the rest.
        description.get("independent", False),
        description.get("signature", DEFAULT_SIGNATURE),
    )
    return Portable(module, weights, _read_checks(description)), interface, description["x64"]


def _as_plain(array: np.ndarray) -> np.ndarray:
    """Views a dtype that `.npz` cannot store, such as bfloat16, as unsigned integers."""
    is_numpys = array.dtype.type.__module__ == "numpy"
    return array if is_numpys else array.view(f"u{array.itemsize}")


def _described(names: Sequence[Any], avals: Sequence[Any]) -> list[dict[str, Any]]:
    def shape(aval: Any) -> list[int | str]:
        return [str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in aval.shape]

    pairs = zip(names, avals, strict=True)
    return [{"name": name, "shape": shape(x), "dtype": x.dtype.name} for name, x in pairs]


def _read_checks(description: Mapping[str, Any]) -> Checks:
    def read(check: Mapping[str, Any]) -> Check:
        details = ((name, np.dtype(dtype)) for name, dtype in check["details"].items())
        return Check(check["message"], tuple(details))

    return Checks(tuple(map(read, description.get("checks", ()))))  # Format 1 has none.


def _checksum(description: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _only_export(folder: AnyPath) -> AnyPath:
    """Returns the binary in `folder`, or else that of the only whole export in its subfolders."""
    if not (found := _binaries_in(folder)):
        inner = (folder / name for name in sorted(names_in(folder)) if not name.startswith("."))
        found = [binary for each in inner for binary in _binaries_in(each)]
    if len(found) > 1:  # The description is written last.
        found = [x for x in found if x.with_name(f"{x.name.rpartition('.')[0]}.json").exists()]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{folder} is not one export. Name one of {', '.join(map(str, found))}.")
    raise errors.NotFoundError(f"{folder} is not an export: it has no .ipu_bin file with a .json.")


def _binaries_in(folder: AnyPath) -> list[AnyPath]:
    return [folder / name for name in sorted(names_in(folder)) if name.endswith(".ipu_bin")]


def _existing(path: AnyPath) -> AnyPath:
    if not path.is_file():
        message = f"There is no {path}. An export is a .json and an .ipu_bin file, or their folder."
        raise errors.NotFoundError(message)
    return path


def _read_description(path: AnyPath) -> dict[str, Any]:
    try:
        description = json.loads(path.read_bytes())
        errors.check_format(path, description["format"], _FORMAT_VERSION)
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(path, "it is not an export's description") from error
    if description.pop("sha256", None) != _checksum(description):
        raise _damaged(path, "its checksum is wrong")
    return description


def _read_module(
    entries: Any, description: Mapping[str, Any], path: AnyPath
) -> jax.export.Exported:
    """Deserializes a `jax.export.Exported`. If this JAX cannot, rebuilds it from its StableHLO."""
    versions = f"JAX {description['jax']} wrote {path}, and JAX {jax.__version__}"
    with contextlib.suppress(Exception):  # Another JAX version's format can raise anything.
        module = jax.export.deserialize(bytearray(entries["module"].data))
        module.mlir_module()  # Parses it now, and not at the first call.
        return module
    try:
        module = _rebuilt(entries["stablehlo"].tobytes(), description)
        module.mlir_module()
    except Exception as error:
        message = f"{versions} cannot read it. Install the first, or export again."
        raise errors.InvalidArgumentError(message) from error
    warnings.warn(
        f"{versions} does not promise to run it. It is loaded from its bare StableHLO. Check its "
        "results, or export again.",
        stacklevel=4,
    )
    return module


def _rebuilt(stablehlo: bytes, description: Mapping[str, Any]) -> jax.export.Exported:
    scope = jax.export.SymbolicScope()

    def type_of(array: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        shape = jax.export.symbolic_shape(",".join(map(str, array["shape"])), scope=scope)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(array["dtype"]))

    @jax.jit
    def blank(*_: Any) -> list[jax.Array]:
        results = [jnp.zeros(x.shape, x.dtype) for x in map(type_of, description["outputs"])]
        checks = _read_checks(description)
        return [*results, jnp.asarray(checks.blank())] if checks else results

    with jax.enable_x64(description["x64"]):
        types = map(type_of, description["weights"] + description["inputs"])
        container = jax.export.export(blank, platforms=description["platforms"])(*types)
    return dataclasses.replace(
        container,
        mlir_module_serialized=stablehlo,
        calling_convention_version=description["calling_convention"],
        module_kept_var_idx=tuple(description["kept_arguments"]),
        uses_global_constants=True,
    )


def _damaged(path: AnyPath, reason: str) -> errors.OpError:
    return errors.InvalidArgumentError(f"{path} is damaged: {reason}. Copy it or export it again.")
