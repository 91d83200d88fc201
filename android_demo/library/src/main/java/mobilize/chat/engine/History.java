package mobilize.chat.engine;

import java.util.List;
import org.json.JSONArray;
import org.json.JSONObject;

/** Writes turns as the runtime's messages. */
final class History {
    private History() {}

    /** The messages from which a new conversation goes on with a chat. */
    static JSONArray of(String system, List<Turn> turns, boolean withCalls) {
        JSONArray messages = new JSONArray();
        if (!system.isEmpty()) {
            messages.put(Json.object("role", "system", "content", system));
        }
        for (Turn turn : turns) {
            if (turn.steps.isEmpty() && turn.status != Turn.Status.STOPPED) {
                continue; // A message that didn't fit, or that failed, would do so again.
            }
            messages.put(user(turn.message));
            Turn.Step last = null;
            for (Turn.Step step : turn.steps) {
                if (step.calls.isEmpty()) {
                    last = step;
                } else if (withCalls) {
                    messages.put(assistant(step)).put(results(step));
                }
            }
            // Templates expect the roles to alternate, even where the model was stopped before it said anything.
            messages.put(last == null ? Json.object("role", "assistant", "content", "") : assistant(last));
        }
        return messages;
    }

    static JSONObject user(String text) {
        return Json.object("role", "user", "content", text);
    }

    static JSONObject assistant(Turn.Step step) {
        JSONArray calls = new JSONArray();
        for (Turn.Call call : step.calls) {
            JSONObject function = Json.object("name", call.name, "arguments", call.arguments);
            calls.put(Json.object("type", "function", "function", function));
        }
        return Json.object(
                "role", "assistant",
                "content", step.text,
                "channels", step.thought.isEmpty() ? null : Json.object("thought", step.thought),
                "tool_calls", step.calls.isEmpty() ? null : calls);
    }

    static JSONObject results(Turn.Step step) {
        JSONArray results = new JSONArray();
        for (Turn.Call call : step.calls) {
            results.put(Json.object("type", "tool_response", "name", call.name, "response", call.result));
        }
        return Json.object("role", "tool", "content", results);
    }
}
