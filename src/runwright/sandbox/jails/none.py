"""No jail: guest code can do all that the user can. Only the limits still hold."""

from runwright.sandbox.access import Grants
from runwright.sandbox.jails import Confinement


class NoJail:
    name = "none"
    fix = ""

    def confine(self, access: Grants) -> Confinement:
        return Confinement()
