"""Sign-in with an OpenID Connect provider, for agents and for the web page."""
