package mobilize.android;

import org.jspecify.annotations.Nullable;

/**
 * A failure that an app should expect. Its message is in English, and says what to do. A mistake of the app's own,
 * such as a setting out of range, is an IllegalArgumentException or an IllegalStateException instead.
 */
public class MobilizeException extends RuntimeException {
    private static final long serialVersionUID = 1;

    public enum Kind {
        /** The chat has reached its cap. A message that didn't fit was left out, so the chat can go on. */
        CONTEXT_FULL,
        /** The reply broke its constraint, or called tools without end. Asking again may help. */
        BAD_REPLY,
        /** The model may not fit in memory. {@link LoadOptions#ignoreMemory} loads it anyway. */
        LOW_MEMORY,
        /** The process ended during the last two loads. The next load tries again. */
        INTERRUPTED,
        /** There is too little storage, or a file can't be read or written. */
        STORAGE,
        /** A bundle is not as it was written, or a part of it is missing. */
        DAMAGED,
        /** This phone or this version of the library can't run the bundle. */
        UNSUPPORTED,
        NETWORK,
        /** The catalog can't be read, or lists nothing for this version of the library. */
        CATALOG,
        /** LiteRT-LM returned an error. */
        RUNTIME
    }

    public final Kind kind;

    public MobilizeException(Kind kind, String message) {
        this(kind, message, null);
    }

    public MobilizeException(Kind kind, String message, @Nullable Throwable cause) {
        super(message, cause);
        this.kind = kind;
    }
}
