"""Uploading an export to the Hugging Face Hub."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors

from foredraft.core.errors import ForedraftError, first_line
from foredraft.core.hub import HubName
from foredraft.export.program import PROGRAM_FILE
from foredraft.methods.checkpoint.files import CONFIG
from foredraft.methods.checkpoint.llama_cpp import GGUF_FILE
from foredraft.methods.checkpoint.ownership import CARD
from foredraft.methods.checkpoint.serving import TRTLLM_FILE
from foredraft.nn.weights import SINGLE

# Where a new export lacks one of these, an earlier export's would describe another drafter.
_EXPORTED_FILES = [CONFIG, SINGLE, GGUF_FILE, TRTLLM_FILE, PROGRAM_FILE]
_IN_A_NEW_REPOSITORY = {".gitattributes", CARD}


@dataclass(frozen=True)
class Destination:
    """The repository that --push names."""

    repo: str
    public: bool  # if it is made now. One that exists keeps its visibility

    def check(self) -> None:
        """Refuse, before the export's work, what would make the upload fail or replace a model."""
        if HubName.parse(self.repo) != HubName(self.repo) or "/" not in self.repo:
            raise ForedraftError(f"--push {self.repo} is no repository; write it as OWNER/REPO")
        with self._hub_errors("nothing was written"):
            api = HfApi()
            api.whoami()
            if not api.repo_exists(self.repo):
                return
            info = api.model_info(self.repo)
        others = {file.rfilename for file in info.siblings or ()} - _IN_A_NEW_REPOSITORY
        if others and "foredraft" not in (info.tags or ()):
            raise ForedraftError(
                f"--push {self.repo} holds something else ({min(others)}); name a new repository, "
                "or one that export has pushed to"
            )

    def upload(self, folder: Path) -> str:
        """Upload the folder in one commit, and return the repository's address."""
        by_hand = shlex.join(["hf", "upload", self.repo, str(folder), "."])
        with self._hub_errors(f"the export is kept, and `{by_hand}` uploads it"):
            api = HfApi()
            url = api.create_repo(self.repo, private=not self.public, exist_ok=True)
            api.upload_folder(
                repo_id=self.repo,
                folder_path=folder,
                delete_patterns=_EXPORTED_FILES,
                commit_message="Export a drafter with foredraft",
            )
        return str(url)

    @contextmanager
    def _hub_errors(self, state: str) -> Iterator[None]:
        try:
            yield
        except errors.LocalTokenNotFoundError:
            raise ForedraftError(
                "--push needs a token that may write; run `hf auth login`"
            ) from None
        except Exception as error:  # the hub client's transport errors share no base class
            raise ForedraftError(
                f"cannot push to {self.repo} ({first_line(error):.120}); check your login, its "
                f"right to write there and the connection; {state}"
            ) from None
