package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import java.util.stream.IntStream;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.runtime.Conversation;
import mobilize.android.internal.runtime.Decoding;
import mobilize.android.internal.runtime.Engine;
import mobilize.android.internal.runtime.Refused;
import mobilize.android.internal.runtime.Sampler;

/**
 * Gets a prompt into the model's cache without prefilling what is there already. core/chat/prefix_cache.py explains
 * how, and defines seat, anchor, lead and rest. Here only the latest reply's seat is kept, so any number of chats take
 * the memory of one.
 */
final class PrefixCache {
    static final class Seat {
        Conversation conversation;
        Sampler sampler;
        boolean allowsConstraints;
        /** The runtime keeps a conversation's constraint for its later replies. */
        boolean hasConstraint;
        List<Integer> tokens = Collections.emptyList();
        String rest = "";
        List<Integer> restTokens = Collections.emptyList();
        int reused;
        /** The furthest position in the cache that the conversation may have written. */
        long reach;
        /** After a reply: the chat that asked for it, the prompt with the reply, and whether a stop token follows. */
        Object owner;
        String text = "";
        boolean atStop;

        boolean serves(Sampler wanted, boolean constrained) {
            return sampler.isSameAs(wanted) && (constrained ? allowsConstraints : !hasConstraint);
        }
    }

    /** A prompt cut at the token {@code end}. A seat is fed the lead and forced to write the last token. */
    private static final class Split {
        int end;
        String lead;
        String last;
        String rest;
    }

    private final Engine engine;
    private Seat anchor;
    /** The tokens known to be in the anchor's cache, and the furthest reach of its closed clones. */
    private List<Integer> held = Collections.emptyList();
    private long reach;
    private Seat kept;

    PrefixCache(Engine engine) {
        this.engine = engine;
    }

    /** Returns a seat that holds the start of the prompt. Pass it to {@link #keep} or {@link #release} afterwards. */
    Seat seat(Session chat, boolean constrained, Prompt prompt, BooleanSupplier cancelled) {
        Sampler sampler = chat.sampler;
        // Clones share one random generator, and a forced token draws from it, so a seeded chat never rewinds.
        boolean shares = sampler.seed == null && chat.settings.reusesStart;
        boolean rewinds = shares && engine.bundle.rewind() != 0 && !prompt.text.contains("\0");
        Seat seat = kept;
        kept = null;
        try {
            boolean usable = seat != null && (shares || seat.owner == chat) && seat.serves(sampler, constrained);
            if (!usable || !goesOn(seat, prompt)) {
                release(seat);
                seat = rewinds ? rewound(sampler, constrained, prompt) : null;
                seat = seat == null ? fresh(sampler, constrained, prompt) : seat;
            }
            // The runtime can't be stopped in a prefill, so a long one is fed in parts.
            for (Split part; rewinds && !cancelled.getAsBoolean() && (part = nextPart(seat, prompt)) != null; ) {
                if (!advance(seat, prompt, part)) {
                    seat = fresh(sampler, constrained, prompt);
                    break;
                }
            }
        } catch (RuntimeException e) {
            release(seat);
            forget();
            throw e;
        }
        seat.hasConstraint = constrained;
        seat.owner = chat;
        return seat;
    }

    /** Records what a conversation has been fed, or has written. */
    void extend(Seat seat, List<Integer> tokens) {
        seat.tokens = new ArrayList<>(seat.tokens);
        seat.tokens.addAll(tokens);
        held = anchor == null || seat == anchor ? held : seat.tokens;
    }

    /** Keeps a seat whose tokens are known exactly, for a prompt that continues them. */
    void keep(Seat seat) {
        kept = seat;
    }

    void release(Seat seat) {
        if (seat != null) {
            seat.conversation.close();
            reach = Math.max(reach, seat.reach);
        }
    }

    /** Closes every conversation, so that the next prompt is prefilled from its start. */
    void forget() {
        release(kept);
        release(anchor);
        kept = null;
        anchor = null;
        held = Collections.emptyList();
        reach = 0;
    }

    private Seat fresh(Sampler sampler, boolean constrained, Prompt prompt) {
        forget(); // or the runtime would keep a second cache
        Seat seat = new Seat();
        seat.conversation = engine.converse(sampler, constrained);
        seat.sampler = sampler;
        seat.allowsConstraints = constrained;
        seat.rest = prompt.text;
        seat.restTokens = prompt.tokens;
        return seat;
    }

    /** Whether the prompt only adds to the tokens that a seat holds. If so, the seat is made ready for the rest. */
    private boolean goesOn(Seat seat, Prompt prompt) {
        Map<Integer, String> endings = seat.atStop ? engine.stopTexts : Collections.singletonMap(null, "");
        for (Map.Entry<Integer, String> ending : endings.entrySet()) {
            String seen = seat.text + ending.getValue();
            String rest = prompt.text.startsWith(seen) ? prompt.text.substring(seen.length()) : "";
            if (rest.isEmpty() || !opens(prompt, rest)) {
                continue;
            }
            List<Integer> stop = seat.atStop ? Json.listOf(ending.getKey()) : Json.listOf();
            List<Integer> tokens = engine.tokenize(rest);
            List<Integer> all = new ArrayList<>(seat.tokens);
            all.addAll(stop);
            all.addAll(tokens);
            if (all.equals(prompt.tokens)) {
                extend(seat, stop);
                seat.atStop = false;
                seat.reused = seat.tokens.size();
                seat.rest = rest;
                seat.restTokens = tokens;
                return true;
            }
        }
        return false;
    }

    /** Whether the runtime will know if the reply begins in a thought. It looks for the marker only in the rest. */
    private boolean opens(Prompt prompt, String rest) {
        return !prompt.opensThought || Prompt.opensThought(engine, rest);
    }

    /** A clone of the anchor, rewound for this prompt. Makes a new anchor if need be. Null on failure. */
    private Seat rewound(Sampler sampler, boolean constrained, Prompt prompt) {
        int shared = 0;
        while (shared < Math.min(held.size(), prompt.tokens.size() - 1)
                && held.get(shared).equals(prompt.tokens.get(shared))) {
            shared++;
        }
        if (anchor != null && anchor.serves(sampler, constrained)) {
            boolean alike = anchor.allowsConstraints == constrained;
            int least = anchor.tokens.size() + (alike ? Shared.MIN_REUSED_TOKENS : Shared.CONSTRAINED_CLONE_TOKENS);
            Split split = shared < least ? null : split(anchor, prompt, backFrom(shared));
            // The runtime decodes the lead's last token again, hence the 2.
            if (split != null && reach - (split.end - 2) <= engine.bundle.rewind()) {
                Seat seat = cloneOfAnchor(split.end);
                return advance(seat, prompt, split) ? seat : null;
            }
        }
        int first = engine.startIds.size() + 2;
        if (prompt.tokens.size() < first + Shared.MIN_REUSED_TOKENS) {
            return null;
        }
        anchor = fresh(sampler, constrained, prompt);
        Split split = split(anchor, prompt, IntStream.range(first, first + Shared.MIN_REUSED_TOKENS).toArray());
        return split != null && advance(anchor, prompt, split) ? cloneOfAnchor(0) : null;
    }

    private Seat cloneOfAnchor(int reused) {
        Seat seat = new Seat();
        seat.conversation = anchor.conversation.copy();
        seat.sampler = anchor.sampler;
        seat.allowsConstraints = anchor.allowsConstraints;
        seat.tokens = anchor.tokens;
        seat.rest = anchor.rest;
        seat.restTokens = anchor.restTokens;
        seat.reach = anchor.reach;
        seat.reused = reused;
        return seat;
    }

    /** The split that ends the next part of a long prompt. Null if the rest is to be fed whole. */
    private Split nextPart(Seat seat, Prompt prompt) {
        int end = seat.tokens.size() + Shared.PART_TOKENS;
        return end + Shared.MIN_REUSED_TOKENS < prompt.tokens.size() ? split(seat, prompt, backFrom(end)) : null;
    }

    private static int[] backFrom(int end) {
        return Json.list(Shared.STEPS_BACK).stream().mapToInt(steps -> end - ((Number) steps).intValue()).toArray();
    }

    /** The split at the first of {@code ends} that works, or null. */
    private Split split(Seat seat, Prompt prompt, int[] ends) {
        int start = Math.max(seat.tokens.size(), engine.startIds.size());
        String mark = engine.bundle.textMark();
        for (int i = 0; i < ends.length && ends[i] > start + 1; i++) {
            Split split = new Split();
            split.end = ends[i];
            split.last = engine.detokenize(prompt.tokens.subList(split.end - 1, split.end));
            if (!split.last.matches("[^<>\ufffd]+") || engine.stopTexts.containsKey(prompt.tokens.get(split.end - 1))) {
                continue; // The runtime would parse this token, or hold it back.
            }
            List<Integer> before = prompt.tokens.subList(start, split.end - 1);
            List<Integer> after = prompt.tokens.subList(split.end, prompt.tokens.size());
            String lead = engine.detokenize(before);
            String rest = engine.detokenize(after);
            if (!mark.isEmpty() && prompt.text.contains(mark)) { // Decoding doesn't bring the marks back.
                lead = prompt.stretch(lead.length(), split.last.length() + rest.length(), mark);
                rest = prompt.stretch(rest.length(), 0, mark);
            }
            split.lead = exact(lead, before);
            split.rest = exact(rest, after);
            if (!split.lead.isEmpty() && !split.rest.isEmpty() && opens(prompt, split.rest)) {
                return split;
            }
        }
        return null;
    }

    /** The text in a form that encodes to these tokens, or nothing. Decoding may have dropped a first space. */
    private String exact(String text, List<Integer> tokens) {
        if (engine.tokenize(text).equals(tokens)) {
            return text;
        }
        return engine.addsSpace && engine.tokenize(" " + text).equals(tokens) ? " " + text : "";
    }

    /** Feeds a seat the lead and forces the last token. Releases the seat and returns false if it misses the split. */
    private boolean advance(Seat seat, Prompt prompt, Split split) {
        int forced = prompt.tokens.get(split.end - 1);
        Decoding decoding = new Decoding();
        decoding.maxTokens = 1;
        decoding.suppressed = new int[Shared.MAX_VOCABULARY - 1];
        for (int i = 0; i < decoding.suppressed.length; i++) {
            decoding.suppressed[i] = i < forced ? i : i + 1;
        }
        StringBuilder written = new StringBuilder();
        boolean arrived = false;
        try {
            seat.conversation.send(split.lead, decoding, piece -> {
                Chunks.of(piece.message()).forEach(chunk -> written.append(chunk.text));
                return true;
            });
            boolean same = Text.withoutStart(written.toString(), " ").equals(Text.withoutStart(split.last, " "));
            arrived = same && seat.conversation.tokenCount() == split.end;
        } catch (Refused e) {
            // If the prompt is at fault, the reply fails too and says why.
        } finally {
            release(arrived ? null : seat);
        }
        if (arrived) {
            extend(seat, prompt.tokens.subList(seat.tokens.size(), split.end));
            seat.rest = split.rest;
            seat.restTokens = prompt.tokens.subList(split.end, prompt.tokens.size());
            seat.reach = split.end;
        }
        return arrived;
    }
}
