package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import mobilize.android.Chunk;
import mobilize.android.Chunk.Kind;
import mobilize.android.Usage;
import mobilize.android.Usage.Ending;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.calls.Finder;
import mobilize.android.internal.chat.PrefixCache.Seat;
import mobilize.android.internal.constraints.Constraint;
import mobilize.android.internal.runtime.Decoding;
import mobilize.android.internal.runtime.Engine;
import mobilize.android.internal.runtime.Piece;

/**
 * One reply, from a rendered prompt to its last chunk and its count of tokens.
 *
 * <p>LiteRT-LM streams text without token ids, and doesn't say why a reply ended. To work around that, this tokenizes
 * the chunks again, and compares two counts: the generated tokens, by which the runtime's cache grew, and the visible
 * tokens, which the text accounts for. A stop token is generated but not visible.
 */
final class Generation {
    /** The chunks that have been passed on. */
    final List<Chunk> given = new ArrayList<>();

    private final Session chat;
    private final Engine engine;
    private final PrefixCache cache;
    private final Prompt prompt;
    private final Decoding decoding;
    private final Constraint constraint;
    private final StopTexts stopTexts;
    /** Null if no call is expected. */
    private final Finder finder;
    /** What the model has written, with the markers around a thought, which the runtime takes out. */
    private final List<Chunk> written = new ArrayList<>();
    private final long beganNanos = System.nanoTime();
    private long firstNanos;
    private long endedNanos;
    private int firstChunks;
    private boolean inThought;
    /** How many characters of the open call have come on the runtime's channel for calls. */
    private int streamedOfCall;
    private Seat seat;

    Generation(Session chat, Prompt prompt, Decoding decoding, Request request, Consumer<Chunk> out) {
        this.chat = chat;
        this.prompt = prompt;
        this.decoding = decoding;
        engine = chat.model.engine;
        cache = chat.model.cache;
        constraint = request.constraint;
        inThought = prompt.opensThought;
        stopTexts = new StopTexts(request.stops, chunk -> {
            boolean cleans = constraint != null && chunk.kind == Kind.TEXT;
            given.add(cleans ? new Chunk(Kind.TEXT, constraint.cleaned(chunk.text)) : chunk);
            out.accept(given.get(given.size() - 1));
        });
        Bundle bundle = engine.bundle;
        finder = chat.settings.tools.isEmpty() || bundle.calls == null || constraint != null
                ? null
                : new Finder(
                        bundle.calls, chat.settings.tools, bundle.thought().start, bundle.thought().end, stopTexts);
    }

    Usage run(int dropped, BooleanSupplier cancelled) {
        seat = cache.seat(chat, constraint != null, prompt, cancelled);
        try {
            int count;
            try {
                count = cancelled.getAsBoolean() ? 0 : stream(cancelled);
            } finally {
                if (finder != null) {
                    finder.finish();
                }
            }
            stopTexts.flush();
            return usage(stopTexts.found ? 0 : count, dropped);
        } finally {
            cache.release(seat);
        }
    }

    /** Returns the tokens in the cache after the reply, or 0 if it didn't run to its end. */
    private int stream(BooleanSupplier cancelled) {
        seat.reach = prompt.tokens.size() + limit();
        boolean ended = seat.conversation.send(seat.rest, decoding, piece -> {
            endedNanos = piece.nanos;
            if (cancelled.getAsBoolean()) {
                return false;
            }
            unfenced(piece.message()).forEach(chunk -> take(chunk, piece));
            return !stopTexts.found;
        });
        if (!ended) {
            return 0;
        } else if (written.isEmpty()) {
            cache.extend(seat, seat.restTokens);
        }
        seat.reach = seat.conversation.tokenCount();
        return (int) seat.reach;
    }

    /**
     * A workaround: the runtime streams what follows the marker of a call on a channel of its own. When the call ends,
     * it sends the whole call again as text, and the part that was streamed is dropped here.
     */
    private List<Chunk> unfenced(Map<String, Object> message) {
        List<Chunk> chunks = new ArrayList<>();
        String ofCall = Json.text(Json.at(message, "channels", Shared.CALL_CHANNEL));
        if (!ofCall.isEmpty()) {
            for (String text : streamedOfCall == 0 ? Json.listOf(engine.bundle.fence, ofCall) : Json.listOf(ofCall)) {
                chunks.add(new Chunk(Kind.TEXT, text));
                streamedOfCall += text.length();
            }
            return chunks;
        }
        for (Chunk chunk : Chunks.of(message)) {
            if (chunk.text.length() > streamedOfCall) {
                chunks.add(new Chunk(chunk.kind, chunk.text.substring(streamedOfCall)));
            }
            streamedOfCall = 0;
        }
        return chunks;
    }

    private void take(Chunk chunk, Piece piece) {
        boolean isFirst = written.isEmpty();
        if (inThought != (chunk.kind == Kind.THOUGHT)) {
            inThought = !inThought;
            written.add(
                    new Chunk(Kind.THOUGHT, inThought ? engine.bundle.thought().start : engine.bundle.thought().end));
        }
        written.add(chunk);
        String text = chunk.text;
        if (isFirst) {
            firstNanos = piece.nanos;
            firstChunks = written.size();
            cache.extend(seat, seat.restTokens); // Only now is it certain that the prompt was prefilled.
            if (!inThought && constraint == null && Json.isTrue(engine.bundle.manifest.get("leading_space"))) {
                text = Text.withoutStart(text, " ");
            }
        }
        if (!text.isEmpty()) {
            (finder == null ? stopTexts : finder).accept(new Chunk(chunk.kind, text));
        }
    }

    /** The most tokens that the reply can have. */
    private int limit() {
        int room = engine.context - prompt.tokens.size();
        return decoding.maxTokens == 0 ? room : Math.min(decoding.maxTokens, room);
    }

    /** Works out how the reply ended. If its tokens are certain, the seat is kept for the next prompt. */
    private Usage usage(int count, int dropped) {
        Map<String, List<Integer>> known = new HashMap<>();
        List<Integer> visible = new ArrayList<>();
        int thought = 0;
        int early = 1; // The runtime streams a token only once it has written the next.
        for (int i = 0; i < written.size(); i++) {
            List<Integer> tokens = known.computeIfAbsent(written.get(i).text, engine::tokenizePiece);
            visible.addAll(tokens);
            thought += written.get(i).kind == Kind.THOUGHT ? tokens.size() : 0;
            early += i < firstChunks ? tokens.size() : 0;
        }
        int generated = count == 0 ? visible.size() : count - prompt.tokens.size();
        Ending ending =
                stopTexts.found ? Ending.STOP : count == 0 ? Ending.CANCELLED : ending(generated, visible.size());
        int stop = ending == Ending.COMPLETE ? 1 : 0;
        int reply = Math.min(Math.max(generated, stop), limit());
        Usage usage = new Usage(
                ending, prompt.tokens.size(), seat.reused, reply, thought, Math.max(reply - early, 0), dropped,
                prompt.tokens.size() + reply, written.isEmpty() ? 0 : (firstNanos - beganNanos) / 1e9,
                written.isEmpty() ? 0 : (endedNanos - firstNanos) / 1e9);

        String text = Chunks.joined(written, Kind.TEXT);
        boolean plain = written.stream().allMatch(chunk -> chunk.kind == Kind.TEXT)
                && !text.contains("\0")
                && !text.contains("\ufffd");
        if (count > 0 && plain && generated == visible.size() + stop) {
            cache.extend(seat, visible);
            seat.atStop = stop == 1;
            seat.text = prompt.text + text;
            if (ending != Ending.CONTEXT_FULL) {
                cache.keep(seat);
                seat = null;
            }
        }
        return usage;
    }

    private Ending ending(int generated, int visible) {
        if (generated >= engine.context - prompt.tokens.size()) {
            return Ending.CONTEXT_FULL;
        } else if (generated < limit()) {
            return Ending.COMPLETE;
        }
        // At its limit, a reply is complete if its last token is a stop. A part of a character can't be counted.
        Chunk last = written.isEmpty() ? new Chunk(Kind.TEXT, "") : written.get(written.size() - 1);
        boolean stopped = last.kind == Kind.TEXT && !last.text.endsWith("\ufffd") && visible + 1 == limit();
        boolean finished = constraint == null || constraint.isFinished(Chunks.joined(given, Kind.TEXT));
        return stopped && finished ? Ending.COMPLETE : Ending.MAX_TOKENS;
    }
}
