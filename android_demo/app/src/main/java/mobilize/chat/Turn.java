package mobilize.chat;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import org.json.JSONObject;

/** A message of the user's, and all that the model did about it. It never changes, so threads can share it. */
final class Turn {
    enum Status {
        RUNNING,
        DONE,
        STOPPED,
        /** The context had no room for the message, or for the rest of the reply. */
        FULL,
        FAILED
    }

    /** One message of the model's. Each but the last of a turn ends in calls. */
    static final class Step {
        final String thought;
        final String text;
        final List<Call> calls;

        Step(String thought, String text, List<Call> calls) {
            this.thought = thought;
            this.text = text;
            this.calls = Collections.unmodifiableList(new ArrayList<>(calls));
        }
    }

    static final class Call {
        final String name;
        final JSONObject arguments;
        final String result;

        Call(String name, JSONObject arguments, String result) {
            this.name = name;
            this.arguments = arguments;
            this.result = result;
        }
    }

    /** A figure that isn't known is 0. */
    static final class Stats {
        static final Stats UNKNOWN = new Stats(0, 0, 0, 0);

        final double firstTokenSeconds;
        final int decodedTokens;
        final double decodeSeconds;
        /** What the whole chat takes, with this turn. */
        final int contextTokens;

        Stats(double firstTokenSeconds, int decodedTokens, double decodeSeconds, int contextTokens) {
            this.firstTokenSeconds = firstTokenSeconds;
            this.decodedTokens = decodedTokens;
            this.decodeSeconds = decodeSeconds;
            this.contextTokens = contextTokens;
        }
    }

    final String message;
    final List<Step> steps;
    final Status status;
    /** Why it failed, or empty. */
    final String error;
    final Stats stats;

    Turn(String message, List<Step> steps, Status status, String error, Stats stats) {
        this.message = message;
        this.steps = Collections.unmodifiableList(new ArrayList<>(steps));
        this.status = status;
        this.error = error;
        this.stats = stats;
    }

    String thought() {
        StringBuilder all = new StringBuilder();
        for (Step step : steps) {
            addParagraph(all, step.thought);
        }
        return all.toString();
    }

    String answer() {
        StringBuilder all = new StringBuilder();
        for (Step step : steps) {
            addParagraph(all, step.text);
        }
        return all.toString();
    }

    List<Call> calls() {
        List<Call> all = new ArrayList<>();
        for (Step step : steps) {
            all.addAll(step.calls);
        }
        return all;
    }

    private static void addParagraph(StringBuilder to, String text) {
        String trimmed = text.trim();
        to.append(to.length() == 0 || trimmed.isEmpty() ? "" : "\n\n").append(trimmed);
    }
}
