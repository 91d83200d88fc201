"""Recipe files made from the presets."""

from mobilize.base.toml_files import presets


def preset_with(folder, preset, **keys):
    """The path of a copy of the preset that also sets these numbers."""
    lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
    (path := folder / f"{preset}.toml").write_text(lines + presets("recipes")[preset].read_text("utf-8"), "utf-8")
    return path
