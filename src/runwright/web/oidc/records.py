"""The identity that a provider vouches for, a sign-in in progress, and the ways to fail."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

from runwright.errors import RunwrightError, Unavailable
from runwright.settings.sign_in import ADDRESS, ANYONE, lower_ascii
from runwright.unicode import printable_line

LONGEST_NAME = 100


class SignInRefused(RunwrightError):
    """A token or a sign-in that proves nothing. The message never quotes a token."""


class NotAllowed(SignInRefused):
    """The provider vouches for a person whom the operator has not let in."""


class ProviderDown(Unavailable):
    """The provider can't be reached, or its answer can't be used."""


class PendingSignIn(BaseModel):
    """What a browser keeps in a cookie while it is at the provider."""

    state: str
    nonce: str
    verifier: str
    target: str
    """The page to return to."""


@dataclass(frozen=True)
class Identity:
    issuer: str
    subject: str
    name: str
    """A name to show. Users choose their own, so it decides nothing."""
    email: str | None
    """The mail address, if the provider has verified it."""
    groups: Sequence[str]

    @classmethod
    def from_claims(cls, issuer: str, claims: Mapping[str, Any]) -> Self:
        texts = {key: value for key, value in claims.items() if isinstance(value, str) and value}
        if "sub" not in texts:
            raise SignInRefused("The token names no subject.")
        # Some providers send the flag as text, and a single group without a list.
        is_verified = claims.get("email_verified") is True or texts.get("email_verified") == "true"
        listed = (
            claims["groups"] if isinstance(claims.get("groups"), list) else [texts.get("groups")]
        )
        email = texts.get("email") if is_verified else None
        name = texts.get("name") or email or texts.get("preferred_username") or texts["sub"]
        shown = printable_line(name[:LONGEST_NAME])
        groups = [group for group in listed if isinstance(group, str)]
        return cls(issuer, texts["sub"], shown, email, groups)

    @property
    def user(self) -> str:
        """The user's id. It is a digest, so that no subject can spell another user's id."""
        pair = json.dumps([self.issuer.rstrip("/"), self.subject])
        return f"oidc:{hashlib.sha256(pair.encode()).hexdigest()[:32]}"

    def is_allowed(self, rules: Collection[str]) -> bool:
        """Says whether an entry of `--oidc-allow` lets this person in."""
        matches = {ANYONE, f"sub:{self.subject}", *(f"group:{name}" for name in self.groups)}
        if parts := ADDRESS.fullmatch(lower_ascii(self.email or "")):
            matches |= {parts[0], f"@{parts[2]}"}
        return not matches.isdisjoint(rules)

    def describe(self) -> str:
        """Lists what the rules are held against, so that an operator can write one."""
        email = f"the address {self.email[:300]!r}" if self.email else "no verified mail address"
        return f"the subject {self.subject[:300]!r}, {email} and {len(self.groups)} group(s)"
