package mobilize.chat.engine;

import java.util.List;

/** What every chat of this app starts with. */
public final class Bot {
    final String system;
    final List<Tool> tools;
    final boolean greedy;
    final float repetitionPenalty;

    /**
     * @param system the system message, or empty for none
     * @param greedy always take the likeliest token, even if the bundle has sampling settings
     * @param repetitionPenalty 1 for none, or 0 for the bundle's own
     */
    public Bot(String system, List<Tool> tools, boolean greedy, float repetitionPenalty) {
        this.system = system;
        this.tools = tools;
        this.greedy = greedy;
        this.repetitionPenalty = repetitionPenalty;
    }
}
