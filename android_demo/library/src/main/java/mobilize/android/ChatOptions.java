package mobilize.android;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.base.Text;
import mobilize.android.internal.chat.Settings;

/** How a chat starts, and how it samples. The defaults are the model's own. Each method returns this object. */
public final class ChatOptions {
    final Settings settings = new Settings();
    final List<Message> history = new ArrayList<>();
    final Map<String, Tool> tools = new HashMap<>();

    /** Puts a system message in front of the history. */
    public ChatOptions system(String text) {
        history.add(0, Message.system(text));
        return this;
    }

    /** Adds earlier messages, such as those of {@link Chat#history}. */
    public ChatOptions history(List<Message> messages) {
        history.addAll(messages);
        return this;
    }

    /** Offers a tool that the chat runs by itself. The model then gets the result, and goes on. */
    public ChatOptions tool(String declaration, Tool tool) {
        tools.put(declare(declaration), tool);
        return this;
    }

    /**
     * Offers a tool whose calls the app answers: a reply that has one ends with its {@link Reply#calls}.
     *
     * @param declaration JSON with the tool's `name`, `description` and `parameters`, bare or in OpenAI's form
     */
    public ChatOptions tool(String declaration) {
        declare(declaration);
        return this;
    }

    private String declare(String declaration) {
        Map<String, Object> tool = Json.map(Json.parse(declaration));
        if (!tool.containsKey("function")) {
            tool.remove("type");
            tool = Json.object("type", "function", "function", tool);
        }
        Map<String, Object> function = Json.map(tool.get("function"));
        String name = Json.text(function.get("name"));
        boolean straysFromIt = tool.containsKey("parameters") || tool.containsKey("description")
                || function.containsKey("input_schema") || function.containsKey("inputSchema");
        if (name.isEmpty() || straysFromIt || !(function.getOrDefault("parameters", function) instanceof Map)) {
            throw new IllegalArgumentException("Declare a tool as {\"name\": ..., \"description\": ..., "
                    + "\"parameters\": {...}}, unlike " + Text.brief(declaration));
        } else if (settings.tools.stream().anyMatch(other -> name.equals(Json.at(other, "function", "name")))) {
            throw new IllegalArgumentException("Two tools are named `" + name + "`. Rename one.");
        }
        settings.tools.add(tool);
        return name;
    }

    /** Switches thinking for each reply that doesn't say otherwise. */
    public ChatOptions think(boolean think) {
        settings.think = think;
        return this;
    }

    /** 0 is greedy: the model always takes the likeliest token. */
    public ChatOptions temperature(double temperature) {
        Ranges.require("temperature", temperature, 0, Shared.MAX_TEMPERATURE);
        settings.temperature = temperature;
        return this;
    }

    public ChatOptions topP(double topP) {
        Ranges.require("topP", topP, 0, 1);
        settings.topP = topP;
        return this;
    }

    public ChatOptions topK(int topK) {
        Ranges.require("topK", topK, 1, Integer.MAX_VALUE);
        settings.topK = topK;
        return this;
    }

    /** Makes sampling repeatable, if no other chat replies between this one's turns. It can't reuse another's start. */
    public ChatOptions seed(int seed) {
        settings.seed = seed;
        return this;
    }

    /** At the cap, drops the oldest turns and keeps the system message. Otherwise a full chat is an error. */
    public ChatOptions dropOldest(boolean drop) {
        settings.dropsOldest = drop;
        return this;
    }

    /**
     * By default, a prompt is read only from where it differs from the model's last, which can change a close choice
     * of token. With false, nothing that another chat has read is used.
     */
    public ChatOptions reuseStart(boolean reuse) {
        settings.reusesStart = reuse;
        return this;
    }
}
