"""The control API: its listeners, the dispatch of requests, and the web app's sessions."""
