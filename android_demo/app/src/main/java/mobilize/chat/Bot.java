package mobilize.chat;

import android.content.res.Resources;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import mobilize.android.Chat;
import mobilize.android.ChatOptions;
import mobilize.android.Chunk;
import mobilize.android.Message;
import mobilize.android.Model;
import mobilize.android.ReplyOptions;

/** What makes the sample a product's own bot: its system message, its tools, and how it samples. */
final class Bot {
    private final String system;
    private final boolean offersTools;
    private final boolean greedy;
    /** 1 for none, or 0 for the bundle's own. */
    private final double repetitionPenalty;

    Bot(Resources resources) {
        try (Scanner text = new Scanner(resources.openRawResource(R.raw.system_message), "UTF-8")) {
            system = text.useDelimiter("\\A").hasNext() ? text.next() : "";
        }
        offersTools = resources.getBoolean(R.bool.offers_tools);
        greedy = resources.getBoolean(R.bool.greedy);
        repetitionPenalty = Double.parseDouble(resources.getString(R.string.repetition_penalty));
    }

    /** A chat that goes on from these turns. The model reads only what is new, so each message gets its own. */
    Chat chat(Model model, List<Turn> turns) {
        boolean withTools = offersTools && model.info.callsTools;
        ChatOptions options = new ChatOptions();
        if (withTools) {
            options.tool(Calculator.DECLARATION, new Calculator()); // Add your own here.
        }
        if (!system.isEmpty()) {
            options.system(system);
        }
        if (greedy) {
            options.temperature(0);
        }
        turns.forEach(turn -> options.history(messagesOf(turn, withTools)));
        return model.chat(options);
    }

    ReplyOptions replyOptions(boolean think) {
        ReplyOptions options = new ReplyOptions().think(think);
        return repetitionPenalty == 0 ? options : options.repetitionPenalty(repetitionPenalty);
    }

    private static List<Message> messagesOf(Turn turn, boolean withCalls) {
        List<Message> messages = new ArrayList<>();
        if (turn.steps.isEmpty() && turn.status != Turn.Status.STOPPED) {
            return messages; // A message that didn't fit, or that failed, would do so again.
        }
        messages.add(Message.user(turn.message));
        // Templates expect the roles to alternate, even where the model was stopped before it said anything.
        Message answer = Message.assistant("");
        for (Turn.Step step : turn.steps) {
            List<Chunk> chunks = new ArrayList<>();
            chunks.add(new Chunk(Chunk.Kind.THOUGHT, step.thought));
            chunks.add(new Chunk(Chunk.Kind.TEXT, step.text));
            step.calls.forEach(call -> chunks.add(Chunk.call(call.name, call.arguments.toString())));
            if (step.calls.isEmpty()) {
                answer = Message.assistant(chunks);
            } else if (withCalls) {
                messages.add(Message.assistant(chunks));
                step.calls.forEach(call -> messages.add(Message.toolResult(call.name, call.result)));
            }
        }
        messages.add(answer);
        return messages;
    }
}
