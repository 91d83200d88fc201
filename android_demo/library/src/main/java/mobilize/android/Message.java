package mobilize.android;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.chat.Chunks;
import org.jspecify.annotations.Nullable;

/** One message of a chat. To store a chat, keep the {@link #toJson} of each. */
public final class Message {
    private static final List<String> ROLES = Json.listOf("system", "user", "assistant", "tool");
    private static final List<String> PARTS = Json.listOf("text", "tool_response");
    private static final List<String> BODIES = Json.listOf("content", "tool_calls", "channels", "reasoning_content");

    public final String role;
    public final String text;
    final Map<String, Object> fields;
    /** A reply as it streamed, or null. Only the model's template says whether its first space counts. */
    private final @Nullable List<Chunk> chunks;

    Message(Map<String, Object> fields, @Nullable List<Chunk> chunks) {
        this.fields = fields;
        this.chunks = chunks;
        role = Json.text(fields.get("role"));
        text = Chunks.textOf(fields);
    }

    public static Message system(String text) {
        return new Message(Json.object("role", "system", "content", requireNonNull(text)), null);
    }

    public static Message user(String text) {
        return new Message(Json.object("role", "user", "content", requireNonNull(text)), null);
    }

    public static Message assistant(String text) {
        return new Message(Json.object("role", "assistant", "content", requireNonNull(text)), null);
    }

    /** One message of the model's, from the chunks of its thought, its text and its calls. */
    public static Message assistant(List<Chunk> chunks) {
        return new Message(Chunks.asMessage(chunks, false), new ArrayList<>(chunks));
    }

    public static Message toolResult(String name, String result) {
        return new Message(Json.object("role", "tool", "name", name, "content", requireNonNull(result)), null);
    }

    /** Reads a message in OpenAI's form. Throws IllegalArgumentException for one that a model couldn't be shown. */
    public static Message fromJson(String json) {
        Map<String, Object> fields = Json.with(Json.map(Json.parse(json)));
        String role = Json.text(fields.get("role")).trim();
        require(!role.isEmpty(), "a `role`, such as " + String.join(", ", ROLES), json);
        require(BODIES.stream().anyMatch(fields::containsKey), "its `content`", json);
        require(fields.get("function_call") == null, "its call in `tool_calls`", json);
        fields.put("role", ROLES.contains(role.toLowerCase(Locale.ROOT)) ? role.toLowerCase(Locale.ROOT) : role);
        List<Object> parts = Json.list(fields.get("content"));
        boolean typed = !parts.isEmpty() && parts.stream().allMatch(part -> PARTS.contains(Json.at(part, "type")));
        if (fields.get("role").equals("tool") && !(fields.get("content") instanceof String) && !typed) {
            fields.put("content", Json.write(fields.get("content"))); // or the runtime would sort its keys
        } else {
            require(parts.isEmpty() || typed, "the `type` text in each of its parts", json);
            require(parts.stream().noneMatch(Message::lacksText), "a `text` in each of its parts", json);
        }
        for (Object call : Json.listed(fields.get("tool_calls"))) {
            require(Json.at(call, "function") instanceof Map, "a `function` in each of its calls", json);
            if (Json.at(call, "function", "arguments") instanceof String text) {
                Json.map(Json.at(call, "function")).put("arguments", Json.parse(text.isEmpty() ? "{}" : text));
            }
        }
        return new Message(fields, null);
    }

    private static boolean lacksText(Object part) {
        return "text".equals(Json.at(part, "type")) && !(Json.at(part, "text") instanceof String);
    }

    private static void require(boolean has, String what, String json) {
        if (!has) {
            throw new IllegalArgumentException("A message needs " + what + ": " + Text.brief(json));
        }
    }

    /** OpenAI's form, but a call's `arguments` are an object, and a thought is under `channels`. */
    public String toJson() {
        return Json.write(fields);
    }

    @Override
    public String toString() {
        return toJson();
    }

    static List<Map<String, Object>> forModel(List<Message> messages, Model model) {
        List<Map<String, Object>> all = new ArrayList<>();
        for (Message each : messages) {
            all.add(each.chunks == null ? each.fields : Chunks.asMessage(each.chunks, model.loaded.spacesReplies()));
        }
        return all;
    }
}
