"""Starting the plugin, and what goes with a running process: settings, jobs and hooks."""
