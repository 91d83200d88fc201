package mobilize.chat.engine;

import java.io.IOException;

/** A failure of the runtime, or a file that it can't use. The message is written to be shown. */
public final class ChatException extends IOException {
    private static final long serialVersionUID = 1;

    /** Whether a bundle's file is not as it was written. */
    final boolean damage;

    ChatException(String message) {
        this(message, false);
    }

    ChatException(String message, boolean damage) {
        super(message);
        this.damage = damage;
    }

    /** The runtime's reason, without the places in its source that it passed through. */
    static ChatException ofRuntime(String reason) {
        String plain = reason == null ? "" : reason.replaceAll("[A-Z_]+: (?=ERROR: )|(└ )?ERROR: \\[[^\\]]*\\]|└", "");
        plain = plain.replaceAll("\\s+", " ").trim();
        return new ChatException(plain.isEmpty() ? "LiteRT-LM's reason is in the system log." : plain);
    }

    /** Whether the context is full. The runtime has no error code for that, and words it in four ways. */
    boolean isContextFull() {
        String message = getMessage();
        return message.contains("exceeds available state entries")
                || message.contains("too long")
                || message.contains("Not enough space")
                || message.contains("Max number of tokens reached");
    }
}
