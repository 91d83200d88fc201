package mobilize.chat.engine;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentHashMap;

/** LiteRT-LM's C API, through chat_jni.c. A call that fails returns 0, false or null, and {@link #failure} says why. */
final class LiteRtLm {
    static {
        System.loadLibrary("chat_jni");
    }

    /** A piece of a reply: a message in JSON, an error, or neither. */
    static final class Chunk {
        final String json;
        final String error;
        final boolean last;

        Chunk(String json, String error, boolean last) {
            this.json = json;
            this.error = error;
            this.last = last;
        }
    }

    /** Where the chunks of each running reply go, by the number given to {@link #send}. */
    static final Map<Long, Queue<Chunk>> STREAMS = new ConcurrentHashMap<>();

    private LiteRtLm() {}

    /** Returns the context, thinking, tools, top-k, top-p, temperature, and three backends in order of preference. */
    static native double[] describe(byte[] path);

    static native long createEngine(byte[] path, byte[] backend, byte[] cacheFolder, int context);

    static native void deleteEngine(long engine);

    /** The prompt of a chat that has only this message. */
    static native byte[] firstPrompt(long engine, byte[] message, boolean think);

    /** The history and the tools are JSON arrays, or empty. */
    static native long createConversation(
            long engine, byte[] history, byte[] tools, int topK, float topP, float temperature, int seed);

    static native void deleteConversation(long conversation);

    /** Starts a reply and returns at once. A {@code maxTokens} of 0 is no limit. */
    static native boolean send(
            long conversation, byte[] message, boolean think, int maxTokens, float repetitionPenalty,
            float presencePenalty, float frequencyPenalty, boolean suppressNothing, long stream);

    static native void cancel(long conversation);

    static native int tokenCount(long conversation);

    /** The tokens of one of the conversation's prefills, counted from 0. It is -1 past the last. */
    static native int prefilled(long conversation, int turn);

    /** Returns the tokens that the conversation has decoded, and the seconds that they took. */
    static native double[] decoded(long conversation);

    private static native byte[] lastError();

    /** The reason for this thread's last failed call. */
    static ChatException failure() {
        return ChatException.ofRuntime(text(lastError()));
    }

    /** The text as a C string. */
    static byte[] bytes(String text) {
        return (text + '\0').getBytes(UTF_8);
    }

    static String text(byte[] bytes) {
        return bytes == null ? null : new String(bytes, UTF_8);
    }

    /** Called from C, on the runtime's thread. */
    private static void deliver(long stream, byte[] json, byte[] error, boolean last) {
        Queue<Chunk> chunks = STREAMS.get(stream);
        if (chunks != null) {
            chunks.add(new Chunk(text(json), text(error), last));
        }
    }
}
