"""Unpacks those wheels from `make gpu-wheels` that this Python needs. It installs nothing."""

import platform
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename


class UnusableWheel(Exception):
    """The message is one line that names the wheel and the fix."""


def unpack_needed_wheels(folder: Path, requirements: Iterable[str], destination: Path) -> list[str]:
    """Unpacks each wheel whose package is absent or has the wrong version. Returns their names.

    A version is wrong if `requirements` or another unpacked wheel rules it out. All other packages
    stay as the machine has them, since its PyTorch and transformers were installed against those.
    """
    wheels = _wheels_by_package(folder)
    pending = [Requirement(text) for text in (*wheels, *requirements)]
    unpacked = []
    while pending:
        requirement = pending.pop()
        package = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if package in wheels and applies and not _is_installed(requirement):
            wheel = wheels.pop(package)
            _unpack(wheel, destination)
            unpacked.append(wheel.name)
            (distribution,) = metadata.distributions(path=[str(wheel)])
            pending += [Requirement(text) for text in distribution.requires or ()]
    return sorted(unpacked)


def _wheels_by_package(folder: Path) -> dict[str, Path]:
    wheels: dict[str, Path] = {}
    for wheel in sorted(folder.glob("*.whl")):
        try:
            package, *_ = parse_wheel_filename(wheel.name)
        except InvalidWheelFilename:
            raise UnusableWheel(f"{wheel} is not named like a wheel; remove it") from None
        if package in wheels:
            raise UnusableWheel(f"{folder} has two wheels of {package}; remove one")
        wheels[package] = wheel
    return wheels


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _unpack(wheel: Path, destination: Path) -> None:
    *_, tags = parse_wheel_filename(wheel.name)
    if tags.isdisjoint(sys_tags()):
        major, minor, _ = platform.python_version_tuple()
        raise UnusableWheel(
            f"{wheel.name} is for another Python or processor; gather the wheels with "
            f"`make gpu-wheels WHEELS_PYTHON={major}.{minor} WHEELS_ARCH={platform.machine()}`"
        )
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(destination)
    except zipfile.BadZipFile:
        raise UnusableWheel(f"{wheel} is damaged; copy it again") from None
