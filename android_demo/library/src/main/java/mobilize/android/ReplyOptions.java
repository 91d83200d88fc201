package mobilize.android;

import java.util.List;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.chat.Request;
import mobilize.android.internal.constraints.Constraint;

/** What is asked of one reply. The defaults are the chat's and the model's. Each method returns this object. */
public final class ReplyOptions {
    final Request request = new Request();

    public ReplyOptions think(boolean think) {
        request.think = think;
        return this;
    }

    /** Ends a thought after this many tokens. 0 turns thinking off. */
    public ReplyOptions thinkingBudget(int tokens) {
        Ranges.require("thinkingBudget", tokens, 0, Integer.MAX_VALUE);
        request.budget = tokens;
        return this;
    }

    /** Ends each message of the model's after this many tokens, with those of its thought. */
    public ReplyOptions maxTokens(int tokens) {
        Ranges.require("maxTokens", tokens, 1, Integer.MAX_VALUE);
        request.maxTokens = tokens;
        return this;
    }

    /** Holds the answer to a JSON Schema. The model isn't shown it, so say in the message what you want. */
    public ReplyOptions jsonSchema(String schema) {
        return heldTo(Constraint.ofSchema(schema));
    }

    /** Holds the whole answer to a regular expression, in Python's or JavaScript's syntax. */
    public ReplyOptions regex(String pattern) {
        return heldTo(Constraint.ofRegex(pattern));
    }

    private ReplyOptions heldTo(Constraint constraint) {
        if (request.constraint != null && request.constraint.type != constraint.type) {
            throw new IllegalArgumentException("Give a reply a JSON Schema or a regular expression, and not both.");
        }
        request.constraint = constraint;
        return this;
    }

    /** Ends the answer before the first of these texts. */
    public ReplyOptions stopAt(String... texts) {
        List<String> stops = Json.listOf(texts);
        if (stops.stream().anyMatch(String::isEmpty)) {
            throw new IllegalArgumentException("A stop text is empty, so every reply would be. Leave it out.");
        }
        request.stops = stops;
        return this;
    }

    /** 1 is none, and 1.1 is usual for a reply that loops. */
    public ReplyOptions repetitionPenalty(double penalty) {
        Ranges.require("repetitionPenalty", penalty, 1, Shared.MAX_REPETITION_PENALTY);
        request.repetitionPenalty = penalty;
        return this;
    }

    public ReplyOptions presencePenalty(double penalty) {
        Ranges.require("presencePenalty", penalty, -Shared.MAX_PENALTY, Shared.MAX_PENALTY);
        request.presencePenalty = penalty;
        return this;
    }

    public ReplyOptions frequencyPenalty(double penalty) {
        Ranges.require("frequencyPenalty", penalty, -Shared.MAX_PENALTY, Shared.MAX_PENALTY);
        request.frequencyPenalty = penalty;
        return this;
    }
}
