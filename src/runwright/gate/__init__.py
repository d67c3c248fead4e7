"""The one gate of every effect: policy, then approval, then the journal, then the send."""
