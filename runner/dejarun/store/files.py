"""The state folder."""

from pathlib import Path


def private_folder(folder: Path) -> None:
    """Make a folder that only its owner reads and that git ignores.

    One that already holds other things is left as it is: it may be the project itself.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if ignore.exists() or (folder.name != ".dejarun" and any(folder.iterdir())):
        return
    ignore.write_text("*\n")
    try:
        folder.chmod(0o700)
    except PermissionError:  # a mounted volume that belongs to another user
        return
