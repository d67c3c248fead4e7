"""What planner tasks have cost, read from the ledger at each use."""

from dataclasses import dataclass

from mcp_agent._client import client_for
from runwright.models.accounts import Spend


@dataclass(frozen=True)
class TokenCostTracker:
    user_id: str | None = None
    """None: all users of this home."""

    def for_user(self, user_id: str) -> "TokenCostTracker":
        return TokenCostTracker(user_id)

    @property
    def total_cost_usd(self) -> float:
        return self._spend().usd_estimate

    @property
    def total_input_new(self) -> int:
        """All prompt tokens, since the ledger doesn't count cached ones separately."""
        return self._spend().prompt_tokens

    @property
    def total_output(self) -> int:
        return self._spend().completion_tokens

    def _spend(self) -> Spend:
        with client_for("dev-local" if self.user_id is None else self.user_id) as client:
            spend: Spend = client.planner.spent(all_users=self.user_id is None)
        return spend


TOKEN_TRACKER = TokenCostTracker()
