"""Compares a folder with the stored jobs, and plans each change. It stores nothing itself."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sqlalchemy import delete

from runwright.errors import Conflict, InvalidInput
from runwright.gate.approvals.display import describe_rule
from runwright.gate.approvals.records import Rule
from runwright.gate.policy import is_in_uses
from runwright.rights import MOUNT, Rights
from runwright.saved import storage, uses
from runwright.saved.job import check_state_size
from runwright.saved.job_files import formats, stored
from runwright.saved.job_files.hiding import SecretHider, has_mark
from runwright.saved.job_files.plan import ApplyPlan, add_rule, as_rule
from runwright.saved.job_files.records import JobChange, JobFolder, RuleEntry, ToolFiles
from runwright.saved.job_files.schedules import FILL_IN, PRUNE, SchedulePlanner
from runwright.saved.records import Definition, NewTool, SavedTool
from runwright.saved.versions import breaks, changes
from runwright.saved.versions.drafts import Draft, Drafts, check_spelling, with_inner_uses
from runwright.settings.saved import SavedSettings
from runwright.store.tables.approvals import approval_rules
from runwright.tools.source import SAVED


@dataclass
class FolderPlanner:
    settings: SavedSettings
    rights: Rights
    drafts: Drafts
    hider: SecretHider
    schedules: SchedulePlanner
    plan: ApplyPlan
    folder: Path
    live: dict[str, SavedTool]
    rules: dict[str | None, list[tuple[RuleEntry, Rule]]]
    prune: bool
    force: bool
    _wanted: dict[str, SavedTool] = field(default_factory=dict)
    """Each tool as it will be. One that changes has the version 0."""
    _changing: dict[str, Definition] = field(default_factory=dict)
    """The tools that get a new version, with the lines as they are in their files."""

    async def run(self, jobs: JobFolder) -> None:
        self._wanted = {} if self.prune else dict(self.live)
        drafts = {tool.name: await self._read(tool) for tool in jobs.tools}
        allowed = self._uses(jobs.tools, drafts)
        tests = self.drafts.tests
        async with tests.without_writes(needs_jail=False):  # Importing a tool runs its top level.
            for tool in jobs.tools:
                await self._plan_tool(tool, drafts[tool.name], allowed[tool.name])
        types = await tests.check_types(self.plan.user, self._changing)
        self.plan.notes += types.problems + types.notes
        for tool in jobs.tools:
            path = self._path(tool.name + formats.JOB)
            ids = await self.schedules.plan_tool(path, tool, self._wanted[tool.name])
            self._plan_rules(path, tool.name, tool.job.rules, ids)
            self._plan_state(tool, ids)
        self._plan_rules(self.folder / formats.RULES, None, jobs.rules, {})
        for name in sorted(self.live.keys() - drafts.keys()):
            self._plan_absent_tool(name)
        self._check_breaks(jobs.tools)

    def _path(self, filename: str) -> Path:
        return self.folder / formats.TOOLS / filename

    def _has_live_code(self, tool: ToolFiles) -> bool:
        return tool.name in self.live and self.live[tool.name].code.strip() == tool.code.strip()

    async def _read(self, tool: ToolFiles) -> Draft:
        with formats.blaming(self._path(tool.filename)):
            check_spelling(tool.name)
            return await self.drafts.read(NewTool(tool.name, tool.code))

    def _uses(self, tools: list[ToolFiles], drafts: dict[str, Draft]) -> dict[str, list[str]]:
        """Works out what each tool may use, along with what the saved tools that it calls use."""
        allowed = {name: tool.uses for name, tool in self._wanted.items()}
        for tool in tools:
            draft = drafts[tool.name]
            listed = draft.named if draft.settings.uses is None else draft.settings.uses
            with formats.blaming(self._path(tool.filename)):
                allowed[tool.name] = (
                    self.live[tool.name].uses
                    if self._has_live_code(tool)
                    else self.drafts.checked_uses(self.plan.user, listed)
                )
        callers = [each for each in tools if SAVED in dict(uses.tools_in(allowed[each.name]))]
        for tool in callers * self.settings.max_saved_depth:
            own = allowed[tool.name]
            called = (name for name in allowed if is_in_uses(own, SAVED, name))
            inner = [allowed[name] for name in called if breaks.mentions(tool.code, name)]
            allowed[tool.name] = with_inner_uses(own, inner)
        return allowed

    async def _plan_tool(self, tool: ToolFiles, draft: Draft, allowed: list[str]) -> None:
        user, name, live = self.plan.user, tool.name, self.live.get(tool.name)
        mounts = self._mounts(tool, allowed)
        new = draft.with_uses(allowed).model_copy(update={"locks": tool.locks, "mounts": mounts})
        if live and storage.is_unchanged(live, new) and (live.mounts is None) == (mounts is None):
            self._wanted[name] = live
            return
        locks = [*tool.locks, *(live.locks if live else ())]
        with formats.blaming(self._path(tool.filename)):
            earlier = new.model_copy(update={"locks": locks}) if locks else live
            draft = await self.drafts.build(user, name, draft, earlier)
        self.plan.notes += draft.warnings(allowed, name)
        new = draft.with_uses(allowed).model_copy(update={"mounts": mounts})
        self._changing[name] = draft.definition
        self._wanted[name] = new.unsaved(name)
        change = changes.difference(name, live, new)
        parts = {
            "gains" if live else "may use": change.gained,
            "loses": change.lost,
            "locks": change.packages_added if live else [],
        }
        said = [f"{verb} {', '.join(entries)}" for verb, entries in parts.items() if entries]
        self.plan.add(
            JobChange(
                action="change" if live else "add",
                kind="tool",
                tool=name,
                summary="; ".join([f"replaces version {live.version}" if live else "new", *said]),
                diff=change.diff or None,
                widens=bool(live and change.gained),
            ),
            lambda queue: storage.insert_version(
                queue.connection, self.settings, user, name, new, takes_rules=False
            ),
        )

    def _mounts(self, tool: ToolFiles, allowed: list[str]) -> list[str] | None:
        path, listed = self._path(tool.name + formats.JOB), tool.job.mounts
        live, in_uses = self.live.get(tool.name), uses.mounts_in(allowed)
        if listed is None:
            return in_uses or (live.mounts if live else list(self.rights.mount))
        if live and listed == live.mounts and not in_uses:
            return listed
        with formats.blaming(path, "mounts"):
            if in_uses:
                raise InvalidInput("The tool's uses name its mounts. Keep only one of the two.")
            entries = self.drafts.checked_uses(self.plan.user, [MOUNT + each for each in listed])
        return uses.mounts_in(entries)

    def _plan_rules(
        self, path: Path, tool: str | None, entries: list[RuleEntry], ids: dict[str, str]
    ) -> None:
        user, before = self.plan.user, self.rules.get(tool, [])
        held = {entry.key for entry, _ in before}
        unhidden = {self.hider.hidden(entry).key: entry for entry, _ in before}
        wanted: dict[str, RuleEntry] = {}
        for at, entry in enumerate(entries):
            with formats.blaming(path, "rules", at):
                entry = self._checked_rule(tool, entry, ids, unhidden)
            wanted[entry.key] = entry
        for key, entry in wanted.items():
            if key not in held:
                widens = tool in self.live if tool else bool(self.live)
                said = {"summary": self._describe(entry), "widens": widens}
                self.plan.changes.append(JobChange(action="add", kind="rule", tool=tool, **said))
            if key not in held or self._is_renewed(tool, entry):
                self.plan.steps.append(partial(add_rule, user=user, tool=tool, entry=entry))
        for entry, rule in before:
            if entry.key not in wanted:
                self._plan_absent_rule(tool, entry, rule.id)

    def _checked_rule(
        self, tool: str | None, entry: RuleEntry, ids: dict[str, str], stored: dict[str, RuleEntry]
    ) -> RuleEntry:
        if tool is None and (entry.through or entry.schedule):
            raise InvalidInput("A rule with through or schedule belongs in the file of its tool.")
        if tool and entry.only_reads:
            raise InvalidInput(
                f"A rule with only_reads holds everywhere. Move it to {formats.RULES}."
            )
        if unknown := [name for name in entry.through if name not in self._wanted]:
            raise InvalidInput(f"There is no tool {unknown[0][:80]}. Add it, or remove the rule.")
        if entry.schedule:
            if entry.schedule not in ids:
                raise InvalidInput(f"No schedule in this file has the id {entry.schedule[:80]}.")
            return entry.model_copy(update={"schedule": ids[entry.schedule]})
        if has_mark(entry) and entry.key not in stored:
            raise InvalidInput(FILL_IN)
        return stored.get(entry.key, entry)

    def _is_renewed(self, tool: str | None, entry: RuleEntry) -> bool:
        """Says whether one of the rule's tools gets a new version, or is deleted."""
        names = [tool, *entry.through] if tool else []
        return any(self._wanted.get(name) is not self.live.get(name) for name in names)

    def _plan_absent_rule(self, tool: str | None, entry: RuleEntry, rule_id: str) -> None:
        said = self._describe(entry)
        change = JobChange(action="delete", kind="rule", tool=tool, summary=said)
        if self._is_renewed(tool, entry):  # It stays with the old version.
            self.plan.changes.append(change)
        elif self.prune:
            revoke = delete(approval_rules).filter_by(id=rule_id)
            self.plan.add(change, lambda queue: queue.connection.execute(revoke))
        else:
            self.plan.notes.append(f"The rule {rule_id}, which allows {said}, {PRUNE}")

    def _describe(self, entry: RuleEntry) -> str:
        return describe_rule(as_rule(self.hider.hidden(entry), " > ".join(entry.through) or None))

    def _plan_absent_tool(self, name: str) -> None:
        if not self.prune:
            self.plan.notes.append(f"The tool {name} {PRUNE}")
            return
        said = "with its versions, state, schedules and rules"
        change = JobChange(action="delete", kind="tool", tool=name, summary=said)
        self.plan.add(change, lambda queue: storage.remove(queue.connection, self.plan.user, name))

    def _plan_state(self, tool: ToolFiles, ids: dict[str, str]) -> None:
        if tool.state is None:
            return
        since = {ids[key]: tick for key, tick in tool.state.since.items() if key in ids}
        new = tool.state.model_copy(update={"since": since})
        path = self._path(tool.name + formats.STATE)
        old = next((each.state for each in self.plan.stored.tools if each.name == tool.name), None)
        if old:
            ticks = {key: tick for key, tick in old.since.items() if key in since}
            old = old.model_copy(update={"since": ticks})
        hide = self.hider.without_credentials
        if old and hide(old).essence == hide(new).essence:
            return
        with formats.blaming(path):
            check_state_size(self.settings, new.state)
        if old and (old.state or old.since or old.items or old.carried) and not self.force:
            raise Conflict(
                f"{tool.name} remembers other things than {path}, and to replace them could "
                "make it send things again. Leave --state out, or add --force (force=True)."
            )
        count = sum(map(len, new.items.values()))
        said = f"keys: {len(new.state)}, items: {count}, carried writes: {len(new.carried)}"
        change = JobChange(action="change", kind="state", tool=tool.name, summary=said)
        self.plan.add(
            change, lambda q: stored.replace_state(q.connection, self.plan.user, tool.name, new)
        )

    def _check_breaks(self, tools: list[ToolFiles]) -> None:
        edited = {tool.name for tool in tools if not self._has_live_code(tool)}
        unedited = [tool for name, tool in self._wanted.items() if name not in edited]
        for name, old in self.live.items():
            if (new := self._wanted.get(name)) is None:
                callers = breaks.callers(list(self._wanted.values()), name)
                found = [f"{each.name} calls it, and it would be deleted." for each in callers]
            elif new is not old:
                found = breaks.find_breaks(old, new, self.schedules.untouched(name), unedited)
            else:
                continue
            if not self.force:
                changes.refuse_breaks(name, found, changes.USE_FORCE)
            self.plan.notes += [f"{name}: this will fail. {each}" for each in found]
