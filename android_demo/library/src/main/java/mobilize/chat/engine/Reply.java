package mobilize.chat.engine;

import java.util.ArrayList;
import java.util.List;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** Gathers the chunks of one streamed message of the model's. */
class Reply {
    final StringBuilder thought = new StringBuilder();
    final StringBuilder text = new StringBuilder();
    /** Each has a `name` and `arguments`. */
    final List<JSONObject> calls = new ArrayList<>();

    void add(JSONObject chunk) throws JSONException {
        JSONObject channels = chunk.optJSONObject("channels");
        if (channels != null) {
            thought.append(channels.optString("thought"));
        }
        if (chunk.opt("content") instanceof String) {
            text.append(chunk.getString("content"));
        }
        JSONArray parts = Json.array(chunk, "content");
        for (int i = 0; i < parts.length(); i++) {
            text.append(parts.getJSONObject(i).optString("text"));
        }
        JSONArray called = Json.array(chunk, "tool_calls");
        for (int i = 0; i < called.length(); i++) {
            calls.add(called.getJSONObject(i).getJSONObject("function"));
        }
    }

    boolean isEmpty() {
        return thought.length() == 0 && text.length() == 0 && calls.isEmpty();
    }
}
