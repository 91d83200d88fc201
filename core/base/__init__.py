"""What every part uses, and that knows nothing of bundles or chats: files, settings, units and the hub."""
