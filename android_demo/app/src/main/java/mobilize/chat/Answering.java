package mobilize.chat;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Queue;
import mobilize.android.Chunk;
import mobilize.android.Usage;

/** Gathers the chunks of a reply into a turn. */
final class Answering {
    private final String message;
    private final List<Turn.Step> steps = new ArrayList<>();
    private final StringBuilder thought = new StringBuilder();
    private final StringBuilder text = new StringBuilder();
    private final Queue<Chunk> unanswered = new ArrayDeque<>();
    private final List<Turn.Call> answered = new ArrayList<>();

    Answering(String message) {
        this.message = message;
    }

    void add(Chunk chunk) {
        switch (chunk.kind) {
            case THOUGHT -> thought.append(chunk.text);
            case TEXT -> text.append(chunk.text);
            case TOOL_CALL -> unanswered.add(chunk);
            case TOOL_RESULT -> {
                Chunk call = unanswered.remove();
                answered.add(new Turn.Call(call.text, call.arguments(), chunk.text));
                if (unanswered.isEmpty()) {
                    steps.add(new Turn.Step(thought.toString(), text.toString(), answered));
                    thought.setLength(0);
                    text.setLength(0);
                    answered.clear();
                }
            }
        }
    }

    /** {@code usage} is null until the reply has ended, and if it never began. */
    Turn turn(Turn.Status status, String error, Usage usage) {
        List<Turn.Step> all = new ArrayList<>(steps);
        if (thought.length() + text.length() > 0 || status == Turn.Status.DONE) {
            all.add(new Turn.Step(thought.toString(), text.toString(), Collections.emptyList()));
        }
        Turn.Stats stats = usage == null
                ? Turn.Stats.UNKNOWN
                : new Turn.Stats(
                        usage.firstTokenSeconds, usage.decodedTokens, usage.decodeSeconds, usage.contextTokens);
        return new Turn(message, all, status, error, stats);
    }
}
