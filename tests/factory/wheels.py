"""Reads and writes wheels as dicts of their files, so that a test can spoil one."""

import base64
import hashlib
import zipfile


def read(path):
    with zipfile.ZipFile(path) as archive:
        return {m.filename: archive.read(m) for m in archive.infolist() if not m.is_dir()}


def write(path, files, after_recording=None):
    """Writes a true RECORD, and then applies `after_recording` to the files."""
    record = "-".join(path.name.split("-")[:2]) + ".dist-info/RECORD"
    lines = [f"{record},,"]
    for name in files.keys() - {record}:
        digest = base64.urlsafe_b64encode(hashlib.sha256(files[name]).digest()).rstrip(b"=")
        lines.append(f"{name},sha256={digest.decode()},{len(files[name])}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**files, record: "\n".join(lines), **(after_recording or {})}.items():
            archive.writestr(name, content)
    return path


def dist_info(name, version, tags, requires=()):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requires]
    wheel = ["Wheel-Version: 1.0", "Root-Is-Purelib: false", *(f"Tag: {tag}" for tag in tags)]
    return {
        f"{folder}/METADATA": "\n".join(metadata).encode(),
        f"{folder}/WHEEL": "\n".join(wheel).encode(),
    }
