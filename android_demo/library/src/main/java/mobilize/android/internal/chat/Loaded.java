package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import mobilize.android.Chunk;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Vocabulary;
import mobilize.android.internal.runtime.Conversation;
import mobilize.android.internal.runtime.Decoding;
import mobilize.android.internal.runtime.Engine;
import mobilize.android.internal.runtime.Sampler;

/** An engine, and what its chats share. Call its methods only on the runtime's thread. */
public final class Loaded implements AutoCloseable {
    /** Long enough for a prefill. */
    private static final String TRIAL_QUESTION =
            "Name one of the colors that you can see in the sky on a clear day, and say what it makes you think of.";
    private static final int TRIAL_TOKENS = 6;

    public final Engine engine;
    /** The start of the model's greedy reply to a fixed question. Other weights would give another. */
    public final String trial;
    final Template template;
    final PrefixCache cache;
    final Vocabulary vocabulary;

    /** Takes over the engine, and has it answer: a phone with no usable GPU may fail only at its first token. */
    public Loaded(Engine engine, Vocabulary vocabulary) {
        this.engine = engine;
        this.vocabulary = vocabulary;
        cache = new PrefixCache(engine);
        try {
            template = new Template(engine, vocabulary);
            trial = answerTrial();
        } catch (RuntimeException e) {
            engine.close();
            throw e;
        }
    }

    private String answerTrial() {
        Prompt prompt = template.prompt(
                Json.listOf(Json.object("role", "user", "content", TRIAL_QUESTION)), Json.listOf(), false);
        // What comes before the question may take seconds to read, and may hold today's date.
        String end = prompt.text.substring(Math.max(prompt.text.indexOf(TRIAL_QUESTION), 0));
        while (engine.tokenize(end).size() > engine.context / 2 && end.length() > 1) {
            end = end.substring(end.offsetByCodePoints(0, 1));
        }
        Decoding decoding = new Decoding();
        decoding.maxTokens = TRIAL_TOKENS;
        List<Chunk> chunks = new ArrayList<>();
        try (Conversation conversation = engine.converse(Sampler.greedy(engine.bundle), false)) {
            conversation.send(end, decoding, piece -> {
                chunks.addAll(Chunks.of(piece.message()));
                return true;
            });
        }
        return Chunks.joined(chunks, Chunk.Kind.THOUGHT) + Chunks.joined(chunks, Chunk.Kind.TEXT);
    }

    /** The tokens that a reply may not have, or null for the bundle's own list. */
    int[] suppressed(boolean constrained) {
        Bundle bundle = engine.bundle;
        Set<Integer> own = vocabulary.suppressed;
        if (!constrained) {
            return own == null ? null : Engine.array(own);
        }
        // LLGuidance takes control tokens for text. The first stop token is spared, because it ends a reply with that.
        Set<Integer> controls = new TreeSet<>(engine.stopTexts.keySet());
        StringBuilder markers = new StringBuilder();
        bundle.channels.forEach(channel -> markers.append(channel.start).append(channel.end));
        for (Object token : vocabulary.added) {
            if (Json.isTrue(Json.at(token, "special")) && markers.indexOf(Json.text(Json.at(token, "content"))) < 0) {
                controls.add((int) Json.integer(Json.at(token, "id"), 0));
            }
        }
        engine.stopTexts.keySet().stream().findFirst().ifPresent(controls::remove);
        controls.addAll(own == null ? bundle.suppressed : own);
        return Engine.array(controls);
    }

    public boolean spacesReplies() {
        return template.spacesReplies;
    }

    @Override
    public void close() {
        cache.forget();
        engine.close();
    }
}
