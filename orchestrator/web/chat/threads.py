"""One user's threads with one agent. Whatever a client names is looked up here, among that user's own."""

import re
from contextlib import suppress
from dataclasses import dataclass

import anyio
from ag_ui import core as ag

from counterfoil.agents import File
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import same_user
from counterfoil.orchestrator.app import Orchestrator
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden, Gone, NotFound
from counterfoil.orchestrator.operations.conversations import Said
from counterfoil.orchestrator.run import Run
from counterfoil.orchestrator.runtime.recovery import UNFINISHED
from counterfoil.orchestrator.web.chat import messages
from counterfoil.orchestrator.web.chat.messages import OUR_MESSAGE, OUR_RUN
from counterfoil.orchestrator.web.gate_ids import short_hash

PAGE_RUNS = 50
HASH_CHARACTERS = 32


def began_in_chat(run_id: str) -> bool:
    return bool(re.fullmatch(f"{OUR_RUN}[0-9a-f]{{{HASH_CHARACTERS}}}", run_id))


@dataclass(frozen=True)
class Threads:
    app: Orchestrator
    agent: str
    user: Principal
    endpoint: str

    async def own_run(self, run_id: str) -> Run:
        """Another user's run, or another agent's, is as one that doesn't exist."""
        with suppress(NotFound, Gone, BadRequest):
            run = await self.app.get(run_id)
            if same_user(run.user, self.user) and run.agent == self.agent and run.session is not None:
                return run
        raise NotFound("You have no such conversation with this agent.")

    async def read(self, thread: str, before: str | None = None) -> list[Said]:
        said = await self.app.transcript(thread, user=self.user, before=before, limit=PAGE_RUNS)
        if said:
            await self.own_run(said[-1].run_id)
        return said

    async def read_again(self, thread: str, said: list[Said]) -> list[Said]:
        """Only the latest run is read, if no other can have changed."""
        latest = await self.app.transcript(thread, user=self.user, limit=1)
        if said and latest and said[-1].run_id == latest[-1].run_id:
            earlier = [each for each in said if each.run_id != latest[-1].run_id]
            if not any(each.status in UNFINISHED for each in earlier):
                return earlier + latest
        return await self.read(thread)

    async def unfinished(self, thread: str, said: list[Said]) -> list[Run]:
        """Oldest first. A fork's transcript also has runs of its original's thread, which are left out."""
        run_ids = dict.fromkeys(each.run_id for each in said if each.status in UNFINISHED)
        runs = [await self.own_run(run_id) for run_id in run_ids]
        return [run for run in runs if run.session == thread and run.status in UNFINISHED]

    async def current(self, thread: str, said: list[Said]) -> Run | None:
        if runs := await self.unfinished(thread, said):
            return runs[0]
        return await self.own_run(said[-1].run_id) if said else None

    async def send(self, asked: ag.RunAgentInput, said: list[Said]) -> Run | None:
        """Start a run for the request's last message, if that is a new one of the user's."""
        message, thread = asked.messages[-1] if asked.messages else None, asked.thread_id
        if not isinstance(message, ag.UserMessage):
            return None
        edited = asked.forwarded_props.get("edit") if isinstance(asked.forwarded_props, dict) else None
        if message.id.startswith(OUR_MESSAGE) and (said or edited is None):
            self._require_unchanged(message, said)
            return None
        run_id = self._run_id(thread, message.id)
        if any(each.run_id == run_id for each in said):
            if edited is None and (await self.app.get(run_id)).forked_from:
                return None  # the client has come back, and doesn't repeat that its message was an edit
        elif await self.unfinished(thread, said):
            raise Conflict("This thread's last run has not ended. Follow it, answer it or stop it first.")
        try:
            if edited is not None:
                return await self._fork(str(edited), message, thread, run_id)
            prompt = await anyio.to_thread.run_sync(messages.prompt_of, message.content, {})
            return await self.app.submit(
                prompt, user=self.user, session=thread, agent=self.agent, run_id=run_id, stream=True
            )
        except Forbidden:
            raise Forbidden("You may not use this agent.") from None

    def _run_id(self, thread: str, message_id: str) -> str:
        """Any replica derives the same one, so a message counts once however often it is sent."""
        return OUR_RUN + short_hash(HASH_CHARACTERS, self.user.tenant, self.user.id, thread, message_id)

    def _require_unchanged(self, message: ag.UserMessage, said: list[Said]) -> None:
        text = messages.text_of(message.content)
        for ours in messages.shown(said, self.endpoint):
            is_same = isinstance(ours, ag.UserMessage) and messages.text_of(ours.content) == text
            if ours.id == message.id and is_same:
                return
        raise Conflict(
            "This thread has no such message. Give a new message a new id. To edit one, send it to a new "
            'thread, with forwardedProps: {"edit": its id}.'
        )

    async def _fork(self, edited: str, message: ag.UserMessage, thread: str, run_id: str) -> Run:
        original_id = edited.removeprefix(OUR_MESSAGE).partition("/")[0]
        if edited != messages.prompt_id(original_id) or not original_id.startswith(OUR_RUN):
            raise BadRequest("edit takes the id of a message whose metadata says that it is editable.")
        original = await self.own_run(original_id)
        kept = {messages.file_url(self.endpoint, original.id, file): file for file in original.files}
        prompt = await anyio.to_thread.run_sync(messages.prompt_of, message.content, kept)
        return await self.app.fork(
            original.id, prompt=prompt, session=thread, user=self.user, fork_id=run_id, wait=False
        )

    async def stop(self, thread: str) -> None:
        """The newest first, so that none gets its turn in between."""
        for run in reversed(await self.unfinished(thread, await self.read(thread))):
            await self.app.cancel(run.id, by=self.user, reason="Its user stopped it.")

    async def file(self, run_id: str, sha256: str) -> File:
        """One that the user sent. Those of answers are only in the transcript."""
        run = await self.own_run(run_id)
        files, before = list(run.files), None
        while not (found := [file for file in files if file.sha256 == sha256]):
            said = await self.read(run.session or "", before)
            if not said:
                raise NotFound("You sent no such file.")
            files, before = [file for each in said for file in each.files], said[0].run_id
        return found[0]
