"""Fires saved tools: at the ticks of a cron expression, for webhooks, and for new files."""
