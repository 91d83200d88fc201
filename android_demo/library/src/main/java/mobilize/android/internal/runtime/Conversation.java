package mobilize.android.internal.runtime;

import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Predicate;
import mobilize.android.internal.base.Json;

/** One of the runtime's conversations. After a stop or a failure, it can only be closed. */
public final class Conversation implements AutoCloseable {
    private static final long TICK_MS = 20;
    private static final AtomicLong NEXT_STREAM = new AtomicLong();

    private long handle;

    Conversation(long handle) {
        if (handle == 0) {
            throw LiteRtLm.failure("start a chat");
        }
        this.handle = handle;
    }

    /**
     * Feeds the model a text, and passes each piece of its reply to {@code goesOn}, which stops it by returning false.
     * Returns whether the reply ran to its end. However this ends, the runtime has stopped decoding by then.
     */
    public boolean send(String text, Decoding how, Predicate<Piece> goesOn) {
        long stream = NEXT_STREAM.incrementAndGet();
        BlockingQueue<Piece> pieces = new LinkedBlockingQueue<>();
        LiteRtLm.STREAMS.put(stream, pieces);
        boolean running = LiteRtLm.send(
                handle, LiteRtLm.bytes(Json.write(Json.object("role", "user", "content", text))),
                LiteRtLm.of(how.think), how.budget, how.maxTokens, how.constraintType, LiteRtLm.bytes(how.constraint),
                how.suppressed, how.repetitionPenalty, how.presencePenalty, how.frequencyPenalty, stream);
        try {
            if (!running) {
                throw LiteRtLm.failure("answer");
            }
            while (running) {
                Piece piece = next(pieces);
                running = !piece.last;
                if (!piece.error.isEmpty()) {
                    throw new Refused("answer", piece.error);
                } else if (!goesOn.test(piece)) {
                    return false;
                }
            }
            return true;
        } finally {
            // A workaround: the cancel is repeated, because the runtime ignores it between a prefill and its decoding.
            for (; running; running = !next(pieces).last) {
                LiteRtLm.cancel(handle);
            }
            LiteRtLm.STREAMS.remove(stream);
        }
    }

    private static Piece next(BlockingQueue<Piece> pieces) {
        Piece piece;
        try {
            piece = pieces.poll(TICK_MS, TimeUnit.MILLISECONDS);
        } catch (InterruptedException e) {
            piece = null; // Leaving early would let memory be freed under the runtime.
        }
        return piece == null ? new Piece("", "", false) : piece;
    }

    /** The text that sending this message would add. */
    String render(Object message) {
        byte[] text = LiteRtLm.render(handle, LiteRtLm.bytes(Json.write(message)));
        if (text == null) {
            throw LiteRtLm.failure("render the chat template");
        } else if (text.length == 0) {
            throw new Refused("render the chat template", "it gives an empty prompt");
        }
        return LiteRtLm.text(text);
    }

    /** The position in the cache after the last reply. */
    public int tokenCount() {
        return LiteRtLm.tokenCount(handle);
    }

    /** The two share a cache until one would overwrite the other's tokens. */
    public Conversation copy() {
        return new Conversation(LiteRtLm.cloneConversation(handle));
    }

    @Override
    public void close() {
        LiteRtLm.deleteConversation(handle);
        handle = 0;
    }
}
