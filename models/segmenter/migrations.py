"""Bringing a checkpoint of an earlier format to the newest one."""

from typing import Any


def migrate(saved: dict[str, Any]) -> None:
    if saved["segshot_format"] < 2:
        saved["matcher"] = None
        saved["lessons"] = []
        saved["outputs"] = {"classes": list(saved["classes"]), "keeps_base": True}
    if saved["segshot_format"] < 3:
        saved["added"] = [group | {"zoom": 1, "head": None} for group in saved.pop("lessons")]
        saved["preprocessing"]["crop"] = None
        saved["outputs"]["added"] = list(dict.fromkeys(name for group in saved["added"] for name in group["names"]))
    if saved["segshot_format"] < 4:
        saved["added"] = [group | {"photos": []} for group in saved["added"]]
        saved["outputs"]["colours"] = {}
    if saved["segshot_format"] < 5:
        for group in saved["added"]:
            group |= {"signatures": None, "has_background": True}
            if group["head"]:
                group["head"]["kind"] = "conv"
    if saved["segshot_format"] < 6:
        saved["preprocessing"].setdefault("bands", None)  # the first files of format 5 lack this and the next key
        for rule in saved["outputs"].setdefault("objects", {}).values():
            rule["image_size"] = 0
        saved["supports"] = {}
    if saved["segshot_format"] < 7:
        saved["preprocessing"]["band_statistics"] = None
