"""Files on the Hugging Face Hub."""

from pathlib import Path

from rwkv_peft.errors import UserError


def download(spec: str) -> Path:
    """Fetch `hf://OWNER/REPO[@REVISION]/FILE` into the hub's cache, unless it is there already."""
    parts = spec.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise UserError(f"{spec} does not name a file. Write it as hf://OWNER/REPO/FILE.")
    owner, repository, filename = parts
    repository, _, revision = repository.partition("@")

    import huggingface_hub

    try:
        found = huggingface_hub.hf_hub_download(
            f"{owner}/{repository}", filename, revision=revision or None
        )
    except Exception as error:  # The types depend on the HTTP client, which differs by release.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise UserError(
            f"Cannot download {spec}: {cause}. Check the name and the connection; "
            "a private or gated repository needs `hf auth login`."
        ) from error
    return Path(found)
