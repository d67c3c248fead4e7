"""Only what is transient is tried again: with back-off, jitter and `Retry-After`."""

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential_jitter,
)

from runwright.models.chat import Notify, ignore_event
from runwright.models.faults import Fault
from runwright.settings import Settings


def retrying(settings: Settings, subject: str, notify: Notify = ignore_event) -> AsyncRetrying:
    delay, longest = settings.retry_delay, settings.max_retry_delay
    back_off = wait_exponential_jitter(multiplier=delay, max=longest, jitter=delay)

    def is_worth_retrying(error: BaseException) -> bool:
        return isinstance(error, Fault) and error.transient and (error.retry_after or 0) <= longest

    async def announce(state: RetryCallState) -> None:
        await notify("retry", f"{subject}: {_fault(state)}. Again in {state.upcoming_sleep:.1f} s")

    return AsyncRetrying(
        retry=retry_if_exception(is_worth_retrying),
        stop=stop_after_attempt(settings.model_attempts),
        wait=lambda state: max(back_off(state), _fault(state).retry_after or 0),
        before_sleep=announce,
        reraise=True,
    )


def _fault(state: RetryCallState) -> Fault:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Fault)
    return fault
